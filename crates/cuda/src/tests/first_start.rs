//! What a first start would measure at real shapes.

use std::collections::HashSet;

use octavo_model::Layout;
use octavo_ops::{Mesh, Program};
use octavo_resolver::{Backend, Card, Constants, Override, PlanInputs, PlanOptions, TunedConfig, resolve};
use rayon::prelude::*;

use super::models::{Shape, rank_plan, settings};
use crate::tune::first_start::contests::{self, Choice, Contest};
use crate::tune::first_start::one_token::{OneTokenStep, checks_within, with_entrant};
use crate::verify::comm::exchanges_for;
use crate::verify::dry_run;
use crate::verify::self_check::Checklist;

fn contests_of(program: &Program, card: &Card, options: &PlanOptions) -> Vec<Contest> {
    contests::list(&[(program, &resolve(PlanInputs { card, program, step_tokens: 8192, options }).unwrap())])
}

/// Every shape whole, and then a context-parallel rank, which has a draft layer if `draft`.
fn varied_programs(draft: bool) -> Vec<Program> {
    let divided = Layout { mesh: Mesh { dcp: 2, ..Mesh::tensor_parallel(2) }, draft };
    let whole = Shape::YARDSTICK.into_iter().chain(Shape::VARIED).map(Shape::whole);
    whole.chain([Shape::DeepSeekRank.rank(divided, 0)]).collect()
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
    varied_programs(false).par_iter().enumerate().for_each(|(seed, program)| {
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

#[test]
fn a_worker_s_step_launches_what_the_server_would_and_each_rival_tile_has_a_check() {
    varied_programs(true).par_iter().enumerate().for_each(|(seed, program)| {
        let card = &Card::named(["h20", "b200", "rtx-pro-6000", "a100"][seed % 4]).unwrap();
        let served = rank_plan(program, card, &PlanOptions::default(), &settings(8, 0));
        let step = OneTokenStep::of(program, &served.plan).unwrap();
        assert_eq!(step, serde_json::from_str(&serde_json::to_string(&step).unwrap()).unwrap());
        let plan = step.plan(card).unwrap();
        let kernels_under = |plan| Vec::from_iter(step.launches(plan).unwrap().into_iter().map(|it| it.kernel));
        assert_eq!(kernels_under(&plan), kernels_under(&served.plan), "seed {seed}");

        let all_rivals = step.rivals(&served.plan);
        assert!(all_rivals.len() >= 4, "seed {seed}");
        for entrant in all_rivals.iter().flat_map(|rivals| step.contest(&plan, rivals).entrants) {
            let launches = step.launches(&with_entrant(&plan, entrant.choice)).unwrap();
            let checks = checks_within(&launches, &plan, &entrant);
            let checked = checks.iter().flat_map(|it| dry_run(card, &it.case(plan.constants).build).unwrap().launches);
            let planned = step.launches(&plan).unwrap();
            let known = HashSet::<_>::from_iter(planned.into_iter().chain(checked).map(|launch| launch.kernel));
            let mut gemms = launches.iter().filter(|launch| launch.kernel.file.starts_with("gemm/"));
            assert!(!checks.is_empty() && gemms.all(|it| known.contains(&it.kernel)), "{:#}", entrant.choice);
        }
    });
}

#[test]
fn no_step_is_timed_for_a_tuned_model_or_a_data_parallel_rank() {
    let plan_for = |program, card| {
        let (card, options) = (&Card::named(card).unwrap(), &PlanOptions::default());
        resolve(PlanInputs { card, program, step_tokens: 8192, options }).unwrap()
    };
    let whole = Shape::DeepSeekRank.whole();
    let tuned = plan_for(&whole, "h100");
    assert!(OneTokenStep::of(&whole, &tuned).unwrap().rivals(&tuned).is_empty());

    let mesh = Mesh { dp: 2, expert_parallel: true, ..Mesh::tensor_parallel(1) };
    let rank = Shape::DeepSeekRank.rank(Layout { mesh, draft: false }, 0);
    assert_eq!(OneTokenStep::of(&rank, &plan_for(&rank, "b200")), None);
}
