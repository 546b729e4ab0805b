//! `octavo tune`: times a model's candidate kernels on this card, and writes the winners to a config.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use octavo_cuda::{Tuned, Tuner};
use octavo_resolver::{Card, GemmProblem, TunedConfig};

use crate::flags::{CardArgs, Device, ModelArgs, read_tuned_config};

#[derive(clap::Args)]
#[command(after_help = "Example:
  octavo tune deepseek-ai/DeepSeek-R1 -tp 8 --output h200.json
  octavo serve deepseek-ai/DeepSeek-R1 -tp 8 --tuned-config h200.json")]
#[command(mut_arg("devices", |arg| arg.help("The cards to measure, such as 0,1, which should be idle [default: the first]")))]
pub(crate) struct TuneArgs {
    /// The config to write, or to add to
    #[arg(short, long, value_name = "FILE", default_value = "octavo-tuned.json")]
    output: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    cards: CardArgs,
}

pub(crate) fn run(args: &TuneArgs) -> Result<()> {
    let started = Instant::now();
    let layout = args.model.shape.layout(args.model.draft_tokens()?);
    let step_tokens = args.model.shape.step_tokens(Device::Gpu);
    let model = args.model.open()?;
    // These two differ where the first has a shared expert to itself, or more of the vocabulary.
    let first_rank = model.program(layout, 0)?;
    let last_rank = model.program(layout, layout.ranks - 1)?;
    ensure!(octavo_cuda::gpu_count()? > 0, "tuning needs a GPU, and this machine has none");
    let mut tuner = Tuner::new(args.cards.first())?;
    let mut config = open(&args.output, tuner.card())?;
    // A path that cannot be written should fail before the timing, not after it.
    save(&args.output, &config)?;
    let mut stdout = std::io::stdout();
    let mut layers = Vec::from_iter(GemmProblem::all(&first_rank).into_iter().map(|problem| (problem, &first_rank)));
    for problem in GemmProblem::all(&last_rank) {
        if layers.iter().all(|known| known.0 != problem) {
            layers.push((problem, &last_rank));
        }
    }
    for (index, (problem, program)) in layers.iter().enumerate() {
        writeln!(stdout, "[{}/{}] {problem}", index + 1, layers.len())?;
        let sizes = Vec::from_iter(problem.sizes(program, step_tokens));
        for Tuned { tokens, backend, micros, guessed_micros, .. } in tuner.tune(problem, &sizes, &mut config)? {
            let backend = backend.to_string();
            writeln!(stdout, "{tokens:8} tokens  {backend:8} {micros:9.1} us  (best guess {guessed_micros:.1})")?;
        }
        save(&args.output, &config)?;
    }
    writeln!(stdout, "The smallest batches again, inside a step of the first layers")?;
    for (tokens, before, after) in tuner.tune_in_step(&first_rank, &mut config)? {
        writeln!(stdout, "{tokens:8} tokens  {after:9.1} us  (was {before:.1})")?;
    }
    save(&args.output, &config)?;
    let file = args.output.display();
    let seconds = started.elapsed().as_secs();
    Ok(writeln!(stdout, "tuned {} in {seconds} s; serve with --tuned-config {file}", tuner.card())?)
}

fn open(path: &Path, card: &Card) -> Result<TunedConfig> {
    if !path.exists() {
        return Ok(TunedConfig::new(&path.display().to_string(), card.clone()));
    }
    let config = read_tuned_config(path)?;
    let file = path.display();
    let other = config.card();
    ensure!((&other.name, other.sms) == (&card.name, card.sms), "{file} is for {other}; choose another --output");
    Ok(config)
}

/// Writes by a rename, so that an interruption cannot damage what the file held.
fn save(path: &Path, config: &TunedConfig) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let saved = std::fs::write(&partial, config.to_json()).and_then(|()| std::fs::rename(&partial, path));
    saved.with_context(|| format!("cannot write {}", path.display()))
}
