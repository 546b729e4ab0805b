//! Start-up must foresee every launch: the dry run finds each kernel that a step can use, and the self-check runs it.

use std::collections::BTreeSet;

use octavo_model::Layout;
use octavo_ops::{Mesh, Program};
use octavo_protocol::{Capacity, LayeredChunk, MAX_DRAFTS, Row, Step, Work};
use octavo_resolver::{Card, Constant, Fault, KernelFamily, PlanOptions, TunedConfig};
use rayon::prelude::*;

use super::models::{self, Shape, rank_plan, settings};
use crate::driver::Kernel;
use crate::runtime::{DryModel, GpuSettings, RankPlan, graph_sizes};
use crate::verify::comm::{Exchange, exchanges_for};
use crate::verify::self_check::Checklist;
use crate::verify::terms::Terms;

/// Each model on a card with each kind of kernels.
fn models_on_cards() -> Vec<(Program, Card)> {
    let card = |name| Card { has_cublaslt: name == "l40s", ..Card::named(name).unwrap() };
    let on_cards = |program: Program| ["a100", "l40s", "h100", "b200"].map(|name| (program.clone(), card(name)));
    Shape::YARDSTICK.into_iter().chain(Shape::VARIED).map(Shape::whole).flat_map(on_cards).collect()
}

fn options(program: &Program, card: &Card, batch_invariant: bool) -> PlanOptions {
    let fp8_kv_cache = card.capability == 100 && models::takes_fp8_cache(program);
    PlanOptions { batch_invariant, fp8_kv_cache, ..PlanOptions::default() }
}

fn unchecked(program: &Program, rank_plan: &RankPlan, exchanges: &[Exchange]) -> Vec<String> {
    Checklist::new(program, rank_plan, exchanges).unwrap().unchecked.iter().map(ToString::to_string).collect()
}

#[test]
fn the_self_check_runs_every_kernel_that_serving_does() {
    for (index, (program, card)) in models_on_cards().iter().enumerate() {
        let rank_plan = rank_plan(
            program,
            card,
            &options(program, card, index % 5 == 0),
            &settings(2048, if index % 7 == 0 { MAX_DRAFTS } else { 0 }),
        );
        assert_eq!(unchecked(program, &rank_plan, &[]), [""; 0], "on {card}");
    }
}

#[test]
fn the_self_check_covers_every_launch_of_eight_ranks_with_drafts() {
    let card = &Card::named("h200").unwrap();
    let faults = vec![Fault { family: KernelFamily::CustomAllReduce, reason: String::new() }];
    let through_nccl = PlanOptions { faults, ..PlanOptions::default() };
    for (expert_parallel, options, terms) in [
        (false, PlanOptions::default(), &[Terms::bf16(1), Terms::bf16(9), Terms::int8(9)][..]),
        (true, PlanOptions::default(), &[Terms::bf16(1)]),
        (false, through_nccl, &[1, 2].map(Terms::bf16)),
    ] {
        let layout = Layout { mesh: Mesh { expert_parallel, ..Mesh::tensor_parallel(8) }, draft: true };
        let programs = [0, 7].map(|rank| Shape::DeepSeek.rank(layout, rank));
        let rank_plans = programs.each_ref().map(|program| rank_plan(program, card, &options, &settings(2048, 3)));
        let exchanges = exchanges_for(&programs[0], rank_plans.iter());
        for (program, rank_plan) in programs.iter().zip(&rank_plans) {
            assert_eq!(unchecked(program, rank_plan, &exchanges), [""; 0], "rank {}", program.rank.index);
        }
        let checked_terms = exchanges.iter().filter_map(|exchange| match exchange {
            Exchange::AllReduce { terms, .. } | Exchange::ReduceScatter { terms, .. } => Some(terms),
            _ => None,
        });
        assert_eq!(BTreeSet::<_>::from_iter(checked_terms), BTreeSet::from_iter(terms));
    }
}

#[test]
fn the_self_check_covers_every_launch_of_data_parallel_ranks() {
    let card = &Card::named("h200").unwrap();
    for (dp, tp) in [(8, 1), (16, 1), (2, 4), (2, 8)] {
        let mesh = Mesh { tp, ..models::data_parallel(dp).mesh };
        let program = &Shape::DeepSeek.rank(Layout { draft: true, mesh }, dp * tp - 1);
        let rank_plan = rank_plan(program, card, &PlanOptions::default(), &settings(2048, 3));
        let formats = rank_plan.launches.keys().filter_map(|kernel| kernel.constant("FP8"));
        assert_eq!(BTreeSet::from_iter(formats), BTreeSet::from([0, 1]), "tokens travel as their experts take them");
        let exchanges = exchanges_for(program, [&rank_plan].into_iter());
        assert_eq!(unchecked(program, &rank_plan, &exchanges), [""; 0], "{mesh:?}");
    }
}

#[test]
fn the_self_check_covers_every_launch_of_context_parallel_ranks() {
    let card = &Card::named("h200").unwrap();
    for (tp, options) in
        [(8, PlanOptions::default()), (16, PlanOptions { fp8_kv_cache: true, ..PlanOptions::default() })]
    {
        let program =
            &Shape::DeepSeek.rank(Layout { draft: true, mesh: Mesh { dcp: tp, ..Mesh::tensor_parallel(tp) } }, 1);
        let rank_plan = rank_plan(program, card, &options, &settings(2048, 3));
        assert_eq!(
            unchecked(program, &rank_plan, &exchanges_for(program, [&rank_plan].into_iter())),
            [""; 0],
            "-tp {tp}"
        );
    }
}

#[test]
fn an_unchecked_kernel_is_an_error_only_under_strict_kernels() {
    let program = &Shape::MixtralMini.rank(Layout::tensor_parallel(2), 0);
    let rank_plan = rank_plan(program, &Card::named("h100").unwrap(), &PlanOptions::default(), &settings(1, 0));
    let without_exchanges = Checklist::new(program, &rank_plan, &[]).unwrap();
    without_exchanges.judge_coverage(false).unwrap();
    let error = without_exchanges.judge_coverage(true).unwrap_err().to_string();
    assert!(error.starts_with("the self-check does not cover comm/") && error.contains("--strict-kernels"), "{error}");
}

#[test]
fn a_batch_invariant_step_of_any_size_has_the_arithmetic_of_one_token_s() {
    let only_moves_or_chooses =
        |kernel: &Kernel| ["step/", "moe/", "attention/indexer_top_k"].iter().any(|it| kernel.file.starts_with(it));
    let is_whole_tile = |kernel: &Kernel| {
        ["deepgemm", "cutlass"].iter().any(|name| kernel.file.contains(name)) && kernel.constant("SPLIT_K") == Some(1)
    };
    for (program, card) in &models_on_cards() {
        let [of_one, of_any] =
            [1, 8192].map(|tokens| rank_plan(program, card, &options(program, card, true), &settings(tokens, 0)));
        assert!(of_any.plan.gemms.iter().all(|gemm| gemm.backends().count() == 1), "{}", of_any.plan);
        // A fold only gives the indexer's MMAs more columns.
        let unfolded = |kernel: &Kernel| {
            let mut kernel = kernel.clone();
            if kernel.file.contains("indexer_scores") {
                kernel.constants.retain(|(name, _)| !["WARPGROUPS", "GROUP_ROWS"].contains(name));
            }
            kernel
        };
        let of_one = Vec::from_iter(of_one.launches.keys().map(unfolded));
        let mut others = of_any.launches.keys().filter(|kernel| !of_one.contains(&unfolded(kernel)));
        assert_eq!(others.find(|it| !only_moves_or_chooses(it) && !is_whole_tile(it)), None, "on {card}");
    }
}

#[test]
fn a_long_context_needs_no_more_scratch_than_a_short_one() {
    let card = &Card::named("h100").unwrap();
    for shape in [Shape::DeepSeekRank, Shape::Mixtral] {
        let [short, long] = [8000, 80_000].map(|context_tokens| {
            let settings = GpuSettings { context_tokens, ..settings(8192, 0) };
            rank_plan(&shape.whole(), card, &PlanOptions::default(), &settings).workspace_size.scratch_bytes
        });
        assert_eq!(long, short, "{shape:?}");
    }
}

/// From one up, and as often small as large.
fn up_to(rng: &mut fastrand::Rng, most: usize) -> usize {
    ((most + 1) as f64).powf(rng.f64()) as usize
}

fn random_step(rng: &mut fastrand::Rng, capacity: &Capacity) -> Vec<Row> {
    let row = |slot, work| Row { slot, new_pages: Vec::new(), new_window_pages: Vec::new(), work, mask: None };
    let most_decodes = graph_sizes(capacity).last().unwrap();
    let decodes = (up_to(rng, most_decodes + 1) - 1).min(capacity.max_num_seqs - 1);
    let mut rows: Vec<_> = (0..decodes).map(|slot| row(slot, Work::Decode { max_position: 1 })).collect();
    let mut budget = capacity.step_tokens - decodes * (1 + capacity.draft_tokens);
    let longest = up_to(rng, capacity.context_tokens);
    let prefills = up_to(rng, capacity.max_num_seqs - decodes);
    while budget > 0 && rows.len() < decodes + prefills {
        let length = rng.usize(1..=longest).min(budget);
        let start = up_to(rng, capacity.context_tokens - length + 1) - 1;
        let work = Work::Prefill {
            start,
            tokens: vec![0; length],
            next: rng.bool().then_some(0),
            score: rng.bool().then_some(0),
        };
        rows.push(row(rows.len(), work));
        budget -= length;
    }
    rows
}

/// In half of the steps that could have one.
fn random_layered_chunk(rng: &mut fastrand::Rng, rows: &[Row], capacity: &Capacity) -> Option<LayeredChunk> {
    let layers = capacity.pausable_layers.filter(|_| rng.bool())?;
    let fits =
        |row: &&Row| matches!(&row.work, Work::Prefill { tokens, .. } if tokens.len() <= capacity.most_paused_tokens());
    let slot = rng.choice(Vec::from_iter(rows.iter().filter(fits)))?.slot;
    let start = rng.usize(..layers);
    Some(LayeredChunk { slot, layers: start..rng.usize(start + 1..=layers) })
}

fn random_options(rng: &mut fastrand::Rng, card: &Card, seed: usize) -> PlanOptions {
    let mut config = TunedConfig::new("random", card.clone());
    for constant in Constant::ALL.into_iter().filter(|_| seed >= 16) {
        config.record_constant(constant, *rng.choice(constant.candidates()).unwrap());
    }
    let batch_invariant = seed.is_multiple_of(3);
    PlanOptions {
        batch_invariant,
        fp8_kv_cache: card.converts_fp8() && rng.bool(),
        no_custom_all_reduce: (!batch_invariant && rng.bool()).then(|| "a flag".into()),
        tuned: Some(config),
        ..PlanOptions::default()
    }
}

/// Nothing compiles while serving, so a kernel that the dry run missed would end the server.
#[test]
fn no_step_needs_more_than_the_dry_run_found() {
    let shapes = [Shape::DeepSeekMini, Shape::DeepSeekRank, Shape::MixtralMini, Shape::Mixtral];
    let cards = models::cards();
    (0..112).into_par_iter().for_each(|seed| {
        let rng = &mut fastrand::Rng::with_seed(seed as u64);
        let shape = match seed {
            ..64 => shapes[seed % 4],
            64..76 => Shape::VARIED[seed % 6],
            _ => [Shape::DeepSeekV32Rank, Shape::Glm5Rank, Shape::DeepSeekV4Flash, Shape::DeepSeekRank][seed % 4],
        };
        let model = shape.open();
        let card = &cards[rng.usize(..cards.len())];
        let draft_tokens = if rng.bool() { rng.usize(..=MAX_DRAFTS) } else { 0 };
        let settings = match seed {
            ..8 | 48..52 | 76..80 => {
                GpuSettings { context_tokens: model.context_tokens(), ..settings(8192, draft_tokens) }
            }
            _ => GpuSettings {
                max_num_seqs: up_to(rng, 1024),
                context_tokens: up_to(rng, model.context_tokens()),
                ..settings(draft_tokens + up_to(rng, 8192), draft_tokens)
            },
        };
        let mesh = Mesh { expert_parallel: true, ..Mesh::tensor_parallel(rng.usize(1..=2)) };
        let dp = rng.choice([2, 4, 8]).filter(|&dp| (48..70).contains(&seed) && dp <= settings.step_tokens);
        let tp = |dp| if 2 * dp <= settings.step_tokens.min(8) { mesh.tp } else { 1 };
        let mesh = dp.map_or(mesh, |dp| Mesh { tp: tp(dp), ..models::data_parallel(dp).mesh });
        let mesh = if seed >= 76 && seed % 4 == 3 { Mesh { tp: 2, dcp: 2, ..mesh } } else { mesh };
        let layout = Layout { mesh, draft: draft_tokens > 0 && (seed % 4 < 2 && seed < 64 || seed >= 76) };
        let program = &model.program(layout, rng.usize(..mesh.ranks())).unwrap();
        let mut options = random_options(rng, card, seed);
        options.fp8_kv_cache &= models::takes_fp8_cache(program);
        let found = rank_plan(program, card, &options, &settings);
        let dry = DryModel::new(program, &found.plan, &settings).unwrap();
        for _ in 0..200 {
            let draft_tokens = rng.choice(Vec::from_iter(dry.capacity.draft_lengths())).unwrap();
            let mut rows = random_step(rng, &Capacity { draft_tokens, ..dry.capacity });
            let most_tokens = settings.step_tokens.min(settings.max_num_seqs * settings.context_tokens);
            let tokens = |_| if rng.bool() { up_to(rng, most_tokens + 1) - 1 } else { rng.usize(..=most_tokens) };
            let dp_tokens = Vec::from_iter((0..mesh.dp).map(tokens));
            if mesh.dp > 1 && rng.u8(..4) == 0 {
                rows.clear();
            }
            let layered = random_layered_chunk(rng, &rows, &dry.capacity);
            let queue = dry.queue(&Step { rows, drafts: draft_tokens, layered, ..Step::default() }, &dp_tokens);
            let needs = queue.needs();
            assert!(
                found.workspace_size.covers(needs),
                "seed {seed}, {settings:?}: {needs:?} > {:?}",
                found.workspace_size
            );
            let new = queue.launches.iter().map(|launch| &launch.kernel).find(|it| !found.launches.contains_key(it));
            assert!(new.is_none(), "seed {seed}, {settings:?}: the dry run missed {new:?}");
        }
    });
}
