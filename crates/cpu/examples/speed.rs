//! Times one sequence on the CPU, beside the rate at which this machine reads memory.
//!
//!     cargo run --release -p octavo-cpu --example speed -- ibm-granite/granite-3.1-1b-a400m-instruct

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use octavo_checkpoint::{Files, locate};
use octavo_cpu::{CpuExecutor, CpuSettings};
use octavo_model::{Layout, Model};
use octavo_ops::{MatrixId, Op, Program};
use octavo_protocol::{Admission, DeviceError, Executor, Row, Step, Work};
use rayon::prelude::*;

const PROMPT_TOKENS: usize = 256;
const OUTPUT_TOKENS: usize = 64;
const ROUNDS: usize = 5;
/// Far larger than any cache.
const PROBE_BYTES: usize = 1 << 30;

fn main() -> Result<(), Box<dyn Error>> {
    let (model, float32) = match &std::env::args().collect::<Vec<_>>()[..] {
        [_, model] => (model.clone(), false),
        [_, model, flag] if flag == "--float32" => (model.clone(), true),
        _ => return Err("usage: speed MODEL [--float32]".into()),
    };
    let ranks = Model::open(&locate(&model, None, Files::All)?)?.load(Layout::default())?;
    let step_bytes = decode_bytes(&ranks[0].0) as f64;
    let context_tokens = PROMPT_TOKENS + OUTPUT_TOKENS;
    let slots = 1;
    let step_tokens = PROMPT_TOKENS;
    let draft_tokens = 0;
    let kv_cache_bytes = None;
    let settings = CpuSettings {
        float32,
        max_num_seqs: slots,
        step_tokens,
        context_tokens,
        draft_tokens,
        kv_cache_bytes,
        offload_bytes: 0,
    };
    let mut executor = CpuExecutor::new(ranks, settings)?;

    let probe = vec![1u64; PROBE_BYTES / size_of::<u64>()];
    println!("prefill tok/s  decode tok/s  decode GB/s  memory GB/s");
    for _ in 0..ROUNDS {
        let Seconds { prefill, decode, reading } = time_sequence(&mut executor, &probe)?;
        let prefill = PROMPT_TOKENS as f64 / prefill;
        let memory = PROBE_BYTES as f64 / reading;
        println!("{prefill:13.0}  {:12.1}  {:11.1}  {:11.1}", 1.0 / decode, step_bytes / decode / 1e9, memory / 1e9);
    }
    Ok(())
}

/// All but the prefill's are medians.
struct Seconds {
    prefill: f64,
    decode: f64,
    reading: f64,
}

/// A shared machine's memory rate changes from second to second, so the probe is read after each decode step.
fn time_sequence(executor: &mut CpuExecutor, probe: &[u64]) -> Result<Seconds, DeviceError> {
    let capacity = executor.capacity();
    let mut time = |admitted, new_pages, work| {
        let start = Instant::now();
        executor.submit(&Step {
            admitted,
            rows: vec![Row { slot: 0, new_pages, new_window_pages: Vec::new(), work, mask: None }],
            ..Step::default()
        })?;
        executor.collect(Duration::from_secs(600)).map(|_| start.elapsed().as_secs_f64())
    };
    let tokens: Vec<u32> = (0..PROMPT_TOKENS).map(|_| fastrand::u32(..capacity.vocabulary as u32)).collect();
    let admission = Admission { tokens: tokens.clone().into(), prompt_len: tokens.len(), ..Admission::default() };
    let pages = (0..capacity.pages_for(capacity.context_tokens) as u32).collect();
    let prefill = time(vec![admission], pages, Work::Prefill { start: 0, tokens, next: None, score: None })?;
    let mut steps = Vec::new();
    let mut readings = Vec::new();
    for max_position in PROMPT_TOKENS..capacity.context_tokens {
        steps.push(time(Vec::new(), Vec::new(), Work::Decode { max_position })?);
        readings.push(time_reading(probe));
    }
    Ok(Seconds { prefill, decode: median(steps), reading: median(readings) })
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// On all cores.
fn time_reading(words: &[u64]) -> f64 {
    let start = Instant::now();
    black_box(words.par_chunks(1 << 20).map(|chunk| chunk.iter().fold(0, |all, word| all | word)).max());
    start.elapsed().as_secs_f64()
}

/// The weights that one token must read.
fn decode_bytes(program: &Program) -> usize {
    let group = |id: MatrixId| program.matrix(id).bytes() / program.matrix(id).experts;
    let ops = program.ops.iter().map(|op| match op {
        Op::Linear(op) => group(op.weight),
        Op::Mla(op) => group(op.kv_b_proj),
        Op::Mlp(op) => group(op.gate_up) + group(op.down),
        Op::Experts(op) => group(op.router) + (op.routing.top_k + op.shared) * (group(op.gate_up) + group(op.down)),
        _ => 0,
    });
    ops.sum::<usize>() + group(program.head.weight)
}
