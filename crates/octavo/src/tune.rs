//! `octavo tune`: times a model's candidate kernels on this card, and writes the winners to a config.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use octavo_cuda::{Tuned, Tuner};
use octavo_resolver::{Card, GemmProblem, TunedConfig};

use crate::serve::RankArgs;

#[derive(clap::Args)]
#[command(after_help = "Example:
  octavo tune deepseek-ai/DeepSeek-R1 -tp 8 --output h200.json
  octavo serve deepseek-ai/DeepSeek-R1 -tp 8 --tuned-config h200.json")]
pub(crate) struct TuneArgs {
    #[command(flatten)]
    rank: RankArgs,
    /// The config to write, or to add to
    #[arg(short, long, value_name = "FILE", default_value = "octavo-tuned.json")]
    output: PathBuf,
    /// The card to measure, which should be idle
    #[arg(long, value_name = "CARD", default_value_t = 0)]
    devices: usize,
}

pub(crate) fn run(args: &TuneArgs) -> Result<()> {
    let (started, rank) = (Instant::now(), args.rank.open()?);
    ensure!(octavo_cuda::gpu_count()? > 0, "tuning needs a GPU, and this machine has none");
    let mut tuner = Tuner::new(args.devices)?;
    let mut config = open(&args.output, tuner.card())?;
    // A path that cannot be written should fail before the timing, not after it.
    save(&args.output, &config)?;
    let (last, mut stdout) = (args.rank.open_last()?, std::io::stdout());
    let mut layers =
        Vec::from_iter(GemmProblem::all(&rank.program).into_iter().map(|problem| (problem, &rank.program)));
    for problem in GemmProblem::all(&last.program) {
        if layers.iter().all(|known| known.0 != problem) {
            layers.push((problem, &last.program));
        }
    }
    for (index, (problem, program)) in layers.iter().enumerate() {
        writeln!(stdout, "[{}/{}] {problem}", index + 1, layers.len())?;
        let sizes = Vec::from_iter(problem.sizes(program, rank.step_tokens));
        for Tuned { tokens, backend, micros, guessed_micros, .. } in tuner.tune(problem, &sizes, &mut config)? {
            let backend = backend.to_string();
            writeln!(stdout, "{tokens:8} tokens  {backend:8} {micros:9.1} us  (best guess {guessed_micros:.1})")?;
        }
        save(&args.output, &config)?;
    }
    writeln!(stdout, "The smallest batches again, inside a step of the first layers")?;
    for (tokens, before, after) in tuner.tune_in_step(&rank.program, &mut config)? {
        writeln!(stdout, "{tokens:8} tokens  {after:9.1} us  (was {before:.1})")?;
    }
    save(&args.output, &config)?;
    let (file, seconds) = (args.output.display(), started.elapsed().as_secs());
    Ok(writeln!(stdout, "tuned {} in {seconds} s; serve with --tuned-config {file}", tuner.card())?)
}

pub(crate) fn read_config(path: &Path) -> Result<TunedConfig> {
    Ok(TunedConfig::parse(&path.display().to_string(), &crate::read_text(path)?)?)
}

fn open(path: &Path, card: &Card) -> Result<TunedConfig> {
    if !path.exists() {
        return Ok(TunedConfig::new(&path.display().to_string(), card.clone()));
    }
    let config = read_config(path)?;
    let (file, other) = (path.display(), config.card());
    ensure!((&other.name, other.sms) == (&card.name, card.sms), "{file} is for {other}; choose another --output");
    Ok(config)
}

/// By a rename, so that an interruption cannot damage what the file held.
fn save(path: &Path, config: &TunedConfig) -> Result<()> {
    let partial = path.with_added_extension("partial");
    let saved = std::fs::write(&partial, config.to_json()).and_then(|()| std::fs::rename(&partial, path));
    saved.with_context(|| format!("cannot write {}", path.display()))
}
