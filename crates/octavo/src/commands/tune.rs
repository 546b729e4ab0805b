//! `octavo tune`: times a model's candidate kernels on this card, and writes the winners to a config.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use octavo_cuda::{AllReduceTiming, Revision, Tuned, Tuner, tune_all_reduce};
use octavo_ops::Program;
use octavo_resolver::{Card, GemmProblem, TunedConfig};

use crate::flags::{CardArgs, Device, KvCacheArgs, ModelArgs, read_tuned_config};

#[derive(clap::Args)]
#[command(after_help = "Example:
  octavo tune deepseek-ai/DeepSeek-R1 -tp 8 --output h200.json
  octavo serve deepseek-ai/DeepSeek-R1 -tp 8 --tuned-config h200.json")]
#[command(mut_arg("devices", |arg| arg.help("The cards to measure, such as 0,1, which should be idle [default: the first]")))]
pub(crate) struct TuneArgs {
    /// The config to write, or to add to
    #[arg(short, long, value_name = "FILE", default_value = "octavo-tuned.json")]
    output: PathBuf,
    /// Tune only these parts of the plan [default: all; the all-reduce if --devices names a card for each rank]
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    only: Vec<Part>,
    #[command(flatten)]
    kv_cache: KvCacheArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    cards: CardArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Gemms,
    Attention,
    Constants,
    AllReduce,
}

impl TuneArgs {
    /// The parts to tune, in order.
    fn parts(&self, ranks: usize) -> Result<Vec<Part>> {
        let cards = self.cards.devices.len();
        ensure!(
            cards <= 1 || cards == ranks,
            "--devices names {cards} cards; name one, or one for each of {ranks} ranks"
        );
        ensure!(
            cards > 1 || !self.only.contains(&Part::AllReduce),
            "timing the all-reduce takes several ranks; pass --tensor-parallel-size, and a card for each in --devices"
        );
        let is_wanted = |part: &Part| self.only.contains(part) || self.only.is_empty();
        let all =
            [Part::Gemms, Part::Attention, Part::Constants].into_iter().chain((cards > 1).then_some(Part::AllReduce));
        Ok(all.filter(is_wanted).collect())
    }
}

/// A config that is being added to, and the file that it is saved in after each addition.
struct Tuning<'a> {
    tuner: Tuner,
    config: TunedConfig,
    output: &'a Path,
    step_tokens: usize,
}

pub(crate) fn run(args: &TuneArgs) -> Result<()> {
    let started = Instant::now();
    let layout = args.model.shape.layout(args.model.drafts()?);
    let parts = args.parts(layout.mesh.ranks())?;
    ensure!(
        layout.mesh.dp == 1 || !parts.contains(&Part::AllReduce),
        "the all-reduce is timed without --data-parallel-size; name one card in --devices"
    );
    // SAFETY: the process has one thread.
    unsafe { octavo_cuda::export_group_variables(&args.cards.devices) };
    let model = args.model.open()?;
    // These two differ where the first has a shared expert to itself, or more of the vocabulary.
    let first_rank = model.program(layout, 0)?;
    let last_rank = model.program(layout, layout.mesh.ranks() - 1)?;
    ensure!(octavo_cuda::gpu_count()? > 0, "tuning needs a GPU, and this machine has none");
    let tuner = Tuner::new(args.cards.first())?;
    let config = open(&args.output, tuner.card())?;
    let mut run =
        Tuning { tuner, config, output: &args.output, step_tokens: args.model.shape.step_tokens(Device::Gpu) };
    // A path that cannot be written should fail before the timing, not after it.
    run.save()?;
    for part in parts {
        match part {
            Part::Gemms => run.gemms(&first_rank, &last_rank)?,
            Part::Attention => run.attention(&first_rank, args.kv_cache.is_fp8())?,
            Part::Constants => run.constants(&first_rank)?,
            Part::AllReduce => run.all_reduce(&first_rank, &args.cards.devices)?,
        }
        run.save()?;
    }
    let file = args.output.display();
    let seconds = started.elapsed().as_secs();
    Ok(writeln!(stdout(), "tuned {} in {seconds} s; serve with --tuned-config {file}", run.tuner.card())?)
}

impl Tuning<'_> {
    fn gemms(&mut self, first_rank: &Program, last_rank: &Program) -> Result<()> {
        let mut problems = Vec::from_iter(GemmProblem::all(first_rank).into_iter().map(|it| (it, first_rank)));
        for problem in GemmProblem::all(last_rank) {
            if problems.iter().all(|known| known.0 != problem) {
                problems.push((problem, last_rank));
            }
        }
        for (index, (problem, program)) in problems.iter().enumerate() {
            writeln!(stdout(), "[{}/{}] {problem}", index + 1, problems.len())?;
            let sizes = Vec::from_iter(problem.sizes(program, self.step_tokens));
            for tuned in self.tuner.tune_gemm(problem, &sizes, &mut self.config)? {
                let Tuned { tokens, micros, guessed_micros, .. } = tuned;
                let backend = tuned.backend.to_string();
                writeln!(stdout(), "{tokens:8} tokens  {backend:8} {micros:9.1} us  (best guess {guessed_micros:.1})")?;
            }
            self.save()?;
        }
        writeln!(stdout(), "The smallest batches again, inside a step of the first layers")?;
        print(self.tuner.tune_in_step(first_rank, &mut self.config)?)
    }

    fn attention(&mut self, program: &Program, fp8_kv_cache: bool) -> Result<()> {
        writeln!(stdout(), "Decode attention, inside a step of the first layers")?;
        print(self.tuner.tune_attention(program, self.step_tokens, fp8_kv_cache, &mut self.config)?)
    }

    fn constants(&mut self, program: &Program) -> Result<()> {
        writeln!(stdout(), "The constants, inside the steps that each affects")?;
        print(self.tuner.tune_constants(program, self.step_tokens, &mut self.config)?)
    }

    fn all_reduce(&mut self, program: &Program, devices: &[usize]) -> Result<()> {
        writeln!(stdout(), "The all-reduce, in one shot and in two")?;
        for AllReduceTiming { tokens, one_shot, two_shot, .. } in tune_all_reduce(program, devices, &mut self.config)? {
            writeln!(stdout(), "{tokens:8} tokens  {one_shot:9.1?}  {two_shot:9.1?}")?;
        }
        Ok(())
    }

    /// Writes by a rename, so that an interruption cannot damage what the file held.
    fn save(&self) -> Result<()> {
        let partial = self.output.with_added_extension("partial");
        let saved =
            std::fs::write(&partial, self.config.to_json()).and_then(|()| std::fs::rename(&partial, self.output));
        saved.with_context(|| format!("cannot write {}", self.output.display()))
    }
}

fn print(revisions: Vec<Revision>) -> Result<()> {
    for Revision { subject, micros_before, micros_after, .. } in revisions {
        writeln!(stdout(), "{micros_after:12.1} us  (was {micros_before:.1})  {subject}")?;
    }
    Ok(())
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
