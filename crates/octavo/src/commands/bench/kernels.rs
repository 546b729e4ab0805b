//! `octavo bench kernels`: each kernel beside its floor, or a model's step launch by launch.

use anyhow::{Result, bail, ensure};
use octavo_checkpoint::{Files, locate};
use octavo_cuda::{Machine, Profiler, StepShape, time_kernels};
use octavo_model::{Layout, Model};
use octavo_ops::Mesh;
use octavo_resolver::{PlanInputs, PlanOptions, resolve};

use crate::commands::doctor::Selection;
use crate::flags::read_tuned_config;

#[derive(clap::Args)]
pub(crate) struct KernelsArgs {
    /// Time this model's steps, on random weights, in place of single kernels; only its config.json is read
    #[arg(conflicts_with = "only")]
    model: Option<String>,
    /// The sequences in each decode step to time
    #[arg(long, requires = "model", value_delimiter = ',', default_value = "1,8", value_parser = 1..=4096)]
    decode: Vec<i64>,
    /// The tokens that each sequence of a decode step holds already
    #[arg(long, requires = "model", default_value_t = 1152, value_parser = 0..=1 << 20)]
    context: i64,
    /// The drafts that each sequence of a decode step checks; the time to make them is left out
    #[arg(long, requires = "model", default_value_t = 0, value_parser = 0..=7)]
    drafts: i64,
    /// The lengths of prompts to time as well
    #[arg(long, requires = "model", value_delimiter = ',', value_parser = 2..=1 << 15)]
    prefill: Vec<i64>,
    /// The cached tokens that come before each of those prompts
    #[arg(long, requires = "prefill", default_value_t = 0, value_parser = 0..=1 << 20)]
    cached: i64,
    /// Time each prompt in one step with each number of decodes, and neither alone
    #[arg(long, requires = "prefill")]
    mixed: bool,
    /// Time one of this many ranks: all its own work, but not its links [short: -tp]
    #[arg(long, requires = "model", value_name = "RANKS", default_value_t = 1, value_parser = 1..=8)]
    tensor_parallel_size: i64,
    /// Give that rank whole experts [short: -ep]
    #[arg(long, requires = "model")]
    enable_expert_parallel: bool,
    /// Which rank it is
    #[arg(long, requires = "model", default_value_t = 0)]
    rank: usize,
    /// A file from `octavo tune`
    #[arg(long, requires = "model", value_name = "FILE")]
    tuned_config: Option<std::path::PathBuf>,
    #[command(flatten)]
    selection: Selection,
}

pub(crate) fn run(args: &KernelsArgs) -> Result<()> {
    match &args.model {
        Some(model) => time_steps(model, args),
        None => time_each_kernel(&args.selection),
    }
}

fn time_each_kernel(selection: &Selection) -> Result<()> {
    let bandwidth = Machine::measure_bandwidth(selection.device()?)?;
    println!("The floor is the time to move a case's bytes at {:.0} GB/s, measured just now.", bandwidth / 1e9);
    println!("{:>9} {:>9} {:>6} {:>6}", "µs", "floor", "GB/s", "TFLOPS");
    let (mut timed, mut failed) = selection.counts_so_far();
    let ended = time_kernels(&selection.options(false), |timing| match timing.time {
        Ok(time) => {
            let seconds = time.as_secs_f64();
            let bytes = timing.bytes as f64;
            let rate = bytes / seconds / 1e9;
            let flops = (timing.fp8_flops + timing.bf16_flops) as f64 / seconds / 1e12;
            println!("{:9.1} {:9.1} {rate:6.0} {flops:6.0}  {}", 1e6 * seconds, 1e6 * bytes / bandwidth, timing.name);
            timed += 1;
        }
        Err(error) => {
            println!("FAIL {}: {error}", timing.name);
            failed += 1;
        }
    });
    match ended {
        Err(_) if failed > selection.counts_so_far().1 => selection.resume_after(timed, failed)?,
        ended => ended?,
    }
    match (timed, failed) {
        (0, 0) => bail!("no timed case has such a name"),
        (_, 0) => Ok(()),
        _ => bail!("{failed} cases failed; see `octavo doctor`"),
    }
}

fn time_steps(model: &str, args: &KernelsArgs) -> Result<()> {
    let ranks = args.tensor_parallel_size as usize;
    ensure!(args.rank < ranks, "--rank must be below --tensor-parallel-size, which is {ranks}");
    let mesh = Mesh { expert_parallel: args.enable_expert_parallel, ..Mesh::tensor_parallel(ranks) };
    let program =
        Model::open(&locate(model, None, Files::Config)?)?.program(Layout { mesh, draft: false }, args.rank)?;
    let options = PlanOptions {
        tuned: args.tuned_config.as_deref().map(read_tuned_config).transpose()?,
        ..PlanOptions::default()
    };
    let mut profiler = Profiler::open(args.selection.device()?)?;
    for (decodes, prefills) in steps(args) {
        let step_tokens = (decodes.rows() + prefills.rows()).next_power_of_two();
        let plan = resolve(PlanInputs { card: profiler.card(), program: &program, step_tokens, options: &options })?;
        let profile = profiler.profile(&program, &plan, decodes, prefills)?;
        let total = 1e3 * profile.total.as_secs_f64();
        let parts = [decodes, prefills].into_iter().filter(|part| part.sequences > 0);
        let parts = parts.map(|it| format!("{} x {} tokens after {}", it.sequences, it.tokens, it.context));
        println!("{}: {total:.3} ms to the logits. One layer, in µs:", Vec::from_iter(parts).join(", and "));
        profile.layer.iter().for_each(|(launch, micros)| println!("{micros:9.1}  {launch}"));
        println!("{:9.1}  in all\n", profile.layer.iter().map(|(_, micros)| micros).sum::<f64>());
    }
    Ok(())
}

/// The sequences that decode in each step, and those that prefill.
fn steps(args: &KernelsArgs) -> Vec<(StepShape, StepShape)> {
    let shape = |sequences: i64, tokens: i64, context: i64| StepShape {
        sequences: sequences as usize,
        tokens: tokens as usize,
        context: context as usize,
    };
    let none = StepShape::default();
    let decodes = args.decode.iter().map(|&sequences| shape(sequences, 1 + args.drafts, args.context));
    let prefills = args.prefill.iter().map(|&tokens| shape(1, tokens, args.cached));
    if args.mixed {
        decodes.flat_map(|decodes| prefills.clone().map(move |prefills| (decodes, prefills))).collect()
    } else {
        decodes.map(|decodes| (decodes, none)).chain(prefills.map(|prefills| (none, prefills))).collect()
    }
}
