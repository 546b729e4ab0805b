//! Snapshots of the launches that steps queue, so that a change which should move no launch can show that it did not.

use std::collections::HashSet;
use std::fmt::Write;

use octavo_model::Layout;
use octavo_protocol::{Row, Step, Work};
use octavo_resolver::{Card, PlanInputs, PlanOptions, resolve};
use sha2::{Digest, Sha256};

use super::models::{Shape, settings};
use crate::driver::{Argument, Launch, TensorMap};
use crate::runtime::DryModel;

const SNAPSHOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/tests/launch_lists.txt");

fn step(decodes: usize, prefills: &[(usize, usize)]) -> Vec<Row> {
    let decodes = (0..decodes).map(|_| Work::Decode { max_position: 1 });
    let prefill = |&(start, tokens)| Work::Prefill { start, tokens: vec![0; tokens], next: None, score: None };
    let rows = decodes.chain(prefills.iter().map(prefill)).enumerate();
    rows.map(|(slot, work)| Row { slot, new_pages: Vec::new(), new_window_pages: Vec::new(), work, mask: None })
        .collect()
}

/// One line for a launch. Its digest covers the values of the constants and arguments, but not their names.
fn describe(launch: &Launch) -> String {
    let mut values = format!("{:?}", Vec::from_iter(launch.kernel.constants.iter().map(|constant| constant.1)));
    for argument in &launch.arguments {
        match argument {
            Argument::Scalar { word, .. } => write!(values, " {word}"),
            Argument::Struct(bytes) => write!(values, " {bytes:?}"),
            Argument::TensorMap(map) => {
                let TensorMap { start, shape, strides, tile, .. } = &**map;
                write!(values, " {:?}", (start.0, shape, strides, tile))
            }
        }
        .unwrap();
    }
    let Launch { kernel, grid, threads, shared_bytes, cluster, pdl, .. } = launch;
    let pdl = if *pdl { " pdl" } else { "" };
    format!("{} {grid:?}x{threads} {shared_bytes}B c{cluster}{pdl} {:.8x}", kernel.file, Sha256::digest(values))
}

/// The step's number of launches and a digest of them all, then the first launch of each file.
fn summarise(launches: &[Launch]) -> String {
    let lines = Vec::from_iter(launches.iter().map(describe));
    let nameless: String = lines.iter().map(|line| line.split_once(' ').unwrap().1).collect();
    let mut summary = format!("{} launches, {:.16x}\n", lines.len(), Sha256::digest(nameless));
    let mut files = HashSet::new();
    for (launch, line) in launches.iter().zip(lines) {
        if files.insert(launch.kernel.file) {
            writeln!(summary, "  {line}").unwrap();
        }
    }
    summary
}

#[test]
fn steps_queue_the_recorded_launches() {
    let plain = PlanOptions::default;
    let fp8 = || PlanOptions { fp8_kv_cache: true, ..plain() };
    let set_ups = [
        ("deepseek-v3-rank", Shape::DeepSeekRank, "h100", 1, 0, plain()),
        ("deepseek-v3-rank, FP8 KV cache", Shape::DeepSeekRank, "b200", 1, 0, fp8()),
        ("deepseek-v3, whole", Shape::DeepSeek, "h100", 1, 0, plain()),
        ("deepseek-v3, -tp 8, two drafts", Shape::DeepSeek, "h200", 8, 2, plain()),
        ("deepseek-v3, -tp 16", Shape::DeepSeek, "h100", 16, 0, plain()),
        ("mixtral-8x7b", Shape::Mixtral, "h100", 1, 0, plain()),
        ("llama-3-8b", Shape::Llama, "h100", 1, 0, plain()),
        ("llama-3-8b, FP8 KV cache", Shape::Llama, "l40s", 1, 0, fp8()),
        ("granite-1b, batch-invariant", Shape::Granite, "a100", 1, 0, PlanOptions { batch_invariant: true, ..plain() }),
    ];
    let steps = [
        ("1 decode", step(1, &[])),
        ("8 decodes", step(8, &[])),
        ("32 decodes", step(32, &[])),
        ("128 decodes and two prefills", step(128, &[(0, 5), (3000, 1000)])),
        ("a prefill of 8192", step(0, &[(0, 8192)])),
    ];
    let mut text = String::new();
    for (name, shape, card_name, ranks, draft_tokens, options) in set_ups {
        let program = &shape.rank(Layout { draft: draft_tokens > 0, ..Layout::tensor_parallel(ranks) }, 0);
        let card = &Card::named(card_name).unwrap();
        let plan = resolve(PlanInputs { card, program, step_tokens: 8192, options: &options }).unwrap();
        let dry = DryModel::new(program, &plan, &settings(8192, draft_tokens)).unwrap();
        for (step_name, rows) in &steps {
            let step = Step { rows: rows.clone(), drafts: draft_tokens, ..Step::default() };
            let summary = summarise(&dry.queue(&step, &[0]).launches);
            write!(text, "{name} on {card_name}, {step_name}: {summary}").unwrap();
        }
    }
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(SNAPSHOT, &text).unwrap();
    }
    let recorded = std::fs::read_to_string(SNAPSHOT).unwrap();
    assert!(text == recorded, "the launches changed; if that is meant, run with UPDATE_SNAPSHOTS=1 and read the diff");
}

#[test]
fn an_h100_that_plays_a_b200_decodes_with_its_own_attention_launches() {
    let h100 = Card::named("h100").unwrap();
    let played = h100.standing_in_for(&Card::named("b200").unwrap()).unwrap();
    for shape in [Shape::DeepSeekRank, Shape::Llama] {
        let program = &shape.whole();
        let [own, other] = [&h100, &played].map(|card| {
            let plan = resolve(PlanInputs { card, program, step_tokens: 32, options: &PlanOptions::default() });
            let dry = DryModel::new(program, &plan.unwrap(), &settings(32, 0)).unwrap();
            let steps = [1, 16, 32].map(|decodes| Step { rows: step(decodes, &[]), ..Step::default() });
            let launches = steps.iter().flat_map(|step| dry.queue(step, &[0]).launches);
            let attention = launches.filter(|launch| launch.kernel.file.starts_with("attention/"));
            Vec::from_iter(attention.map(|it| (it.kernel, it.grid, it.threads, it.shared_bytes, it.cluster, it.pdl)))
        });
        assert!(!own.is_empty());
        assert_eq!(own, other, "{shape:?}");
    }
}
