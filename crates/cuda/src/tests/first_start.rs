//! What a first start would measure at real shapes.

use octavo_model::Layout;
use octavo_ops::{Mesh, Program};
use octavo_resolver::{Backend, Card, Constants, Override, PlanInputs, PlanOptions, TunedConfig, resolve};
use rayon::prelude::*;

use super::models::{Shape, rank_plan, settings};
use crate::tune::first_start::contests::{self, Choice, Contest};
use crate::verify::comm::exchanges_for;
use crate::verify::dry_run;
use crate::verify::self_check::Checklist;

fn contests_of(program: &Program, card: &Card, options: &PlanOptions) -> Vec<Contest> {
    contests::list(&[(program, &resolve(PlanInputs { card, program, step_tokens: 8192, options }).unwrap())])
}

#[test]
fn a_model_is_measured_only_on_a_card_that_it_is_not_tuned_for() {
    for shape in Shape::YARDSTICK {
        let is_measured =
            |card| !contests_of(&shape.whole(), &Card::named(card).unwrap(), &PlanOptions::default()).is_empty();
        assert_eq!(["h100", "h20", "b200"].map(is_measured), [false, true, true], "{shape:?}");
    }
}

#[test]
fn a_back_end_that_is_ruled_out_is_not_measured() {
    let has_deepgemm = |not_at_all| {
        let options = PlanOptions { not_at_all, ..PlanOptions::default() };
        let contests = contests_of(&Shape::Mixtral.whole(), &Card::named("b200").unwrap(), &options);
        let mut entrants = contests.iter().flat_map(|contest| &contest.entrants);
        entrants.any(|it| matches!(it.choice, Choice::Gemm(_, choice) if choice.backend == Backend::DeepGemm))
    };
    assert!(has_deepgemm(Vec::new()));
    assert!(!has_deepgemm(vec![Override { backend: Backend::DeepGemm, by: "a variable".into() }]));
}

#[test]
fn every_entrant_can_be_queued_and_any_winners_make_a_plan_that_the_self_check_covers() {
    let divided = Layout { mesh: Mesh { dcp: 2, ..Mesh::tensor_parallel(2) }, draft: false };
    let mut programs = Vec::from_iter(Shape::YARDSTICK.into_iter().chain(Shape::VARIED).map(Shape::whole));
    programs.push(Shape::DeepSeekRank.rank(divided, 0));
    programs.par_iter().enumerate().for_each(|(seed, program)| {
        let rng = &mut fastrand::Rng::with_seed(seed as u64);
        let card = &Card::named(["b200", "h20", "rtx-pro-6000", "a100"][seed % 4]).unwrap();
        let mut measured = TunedConfig::new("measured", card.clone());
        for contest in contests_of(program, card, &PlanOptions::default()) {
            for check in contest.entrants.iter().flat_map(|entrant| entrant.timed.iter().chain(&entrant.checked)) {
                let constants = Constants::fitted(card);
                let dry = dry_run(card, &check.case(constants).build).unwrap();
                assert!(!dry.launches.is_empty(), "{check}");
            }
            rng.choice(&contest.entrants).unwrap().choice.record(contest.tokens, 1.0, &mut measured);
        }
        let options = PlanOptions { measured: Some(measured), ..PlanOptions::default() };
        let planned = rank_plan(program, card, &options, &settings(8192, 0));
        assert!(planned.plan.to_string().contains("tuned in measured"), "seed {seed}");
        let exchanges = exchanges_for(program, std::iter::once(&planned));
        let unchecked = Checklist::new(program, &planned, &exchanges).unwrap().unchecked;
        assert!(unchecked.is_empty(), "seed {seed}: {unchecked:?}");
    });
}
