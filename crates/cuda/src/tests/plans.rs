//! What holds for the kernels of real models' plans, which are too large for the simulator to run.

use std::collections::HashSet;

use octavo_ops::Program;
use octavo_resolver::{Card, Plan, PlanInputs, PlanOptions, resolve};

use super::{program, yardstick_shapes};
use crate::driver::Kernel;
use crate::runtime::{GpuSettings, planned_launches};
use crate::verify::self_check;

/// Each model on a card with each kind of kernels.
fn models_on_cards() -> Vec<(Program, Card)> {
    let card = |name| Card { has_cublaslt: name == "l40s", ..Card::named(name).unwrap() };
    let on_cards = |program: Program| ["a100", "l40s", "h100", "b200"].map(|name| (program.clone(), card(name)));
    yardstick_shapes().map(program).into_iter().flat_map(on_cards).collect()
}

fn planned(program: &Program, card: &Card, step_tokens: usize, batch_invariant: bool) -> (Plan, HashSet<Kernel>) {
    let options = &PlanOptions { batch_invariant, fp8_kv_cache: card.capability == 100, ..PlanOptions::default() };
    let plan = resolve(PlanInputs { card, program, step_tokens, options }).unwrap();
    let settings = GpuSettings {
        device: 0,
        max_num_seqs: 256,
        step_tokens,
        context_tokens: 8192,
        draft_tokens: 0,
        memory_utilization: 1.0,
        kv_cache_bytes: None,
    };
    let kernels = planned_launches(program, &plan, &settings).into_iter().map(|launch| launch.kernel).collect();
    (plan, kernels)
}

#[test]
fn the_self_check_runs_every_kernel_that_serving_does() {
    for (index, (program, card)) in models_on_cards().iter().enumerate() {
        let (plan, kernels) = planned(program, card, 2048, index % 5 == 0);
        let kernels = kernels.iter().collect();
        let listed = self_check::checks::list(program, &plan, &kernels).unwrap();
        assert_eq!(self_check::checks::uncovered(&listed, &kernels).first(), None, "on {card}");
    }
}

#[test]
fn a_batch_invariant_step_of_any_size_has_the_arithmetic_of_one_token_s() {
    let only_moves_or_chooses = |kernel: &Kernel| ["step/", "moe/"].iter().any(|start| kernel.file.starts_with(start));
    let is_whole_tile = |kernel: &Kernel| {
        ["deepgemm", "cutlass"].iter().any(|name| kernel.file.contains(name))
            && kernel.constants.contains(&("SPLIT_K", 1))
    };
    for (program, card) in &models_on_cards() {
        let ((_, of_one), (plan, of_any)) = (planned(program, card, 1, true), planned(program, card, 8192, true));
        assert!(plan.gemms.iter().all(|problem| problem.backends().count() == 1), "{plan}");
        let other = of_any.difference(&of_one).find(|it| !only_moves_or_chooses(it) && !is_whole_tile(it));
        assert_eq!(other, None, "on {card}");
    }
}
