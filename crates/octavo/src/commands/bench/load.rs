//! `octavo bench serve`: starts conversations at each rate and concurrency.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::output::OutputArgs;
use super::prompts::{PromptArgs, Prompts};
use super::results::{self, Load, Point, Results};
use super::timing::converse;
use crate::client::{Client, ClientArgs};

#[derive(clap::Args)]
pub(crate) struct LoadArgs {
    /// Requests a second, at random (Poisson) times; `inf` sends them all at once. A list is a sweep
    #[arg(long, value_name = "RATES", value_delimiter = ',', default_value = "inf", value_parser = rate)]
    request_rate: Vec<f64>,
    /// The most requests in flight. A list is a sweep [default: no limit]
    #[arg(long, alias = "multi-turn-concurrency", value_name = "COUNTS", value_delimiter = ',')]
    max_concurrency: Vec<NonZeroUsize>,
    /// Requests at each point of the sweep [default: 4 for each concurrent client, or else 256]
    #[arg(long, value_name = "COUNT")]
    num_prompts: Option<NonZeroUsize>,
    /// Fixes prompts and arrival times; a second run with one seed can hit the prefix cache [default: random]
    #[arg(long)]
    seed: Option<u32>,
    /// Requests to send one by one before measuring; at least one is sent
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    num_warmups: usize,
    /// The pause between a reply and the next turn
    #[arg(long, value_name = "MS", default_value_t = 0, requires = "multi_turn")]
    multi_turn_delay_ms: u32,
    /// Show no progress bar
    #[arg(long)]
    disable_tqdm: bool,
    #[command(flatten)]
    prompts: PromptArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    server: ClientArgs,
    #[command(flatten)]
    _needless: NeedlessArgs,
}

/// Flags of `vllm bench serve` that change nothing here: replies always run to their length, and there is no tokenizer.
#[derive(clap::Args)]
struct NeedlessArgs {
    #[arg(long, hide = true)]
    ignore_eos: bool,
    #[arg(long, hide = true)]
    trust_remote_code: bool,
    #[arg(long, hide = true)]
    tokenizer: Option<String>,
    #[arg(long, hide = true)]
    tokenizer_mode: Option<String>,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&rate| rate >= 0.001).ok_or("expected a number from 0.001 up, or `inf`")
}

pub(super) async fn run(args: LoadArgs) -> Result<()> {
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..));
    let mut rng = Rng::with_seed(seed.into());
    let files = args.output.files(seed, args.prompts.dataset_path())?;
    let mut bench = Benchmark {
        prompts: Prompts::new(args.prompts, rng.fork())?,
        client: Arc::new(Client::connect(args.server).await?),
        rng,
        pause: Duration::from_millis(args.multi_turn_delay_ms.into()),
        percentiles: args.output.metric_percentiles.clone(),
        shows_progress: !args.disable_tqdm,
    };
    for _ in 0..args.num_warmups.max(1) {
        bench.warm_up().await?;
    }

    let model = bench.client.model.clone();
    let label = args.output.label.clone().unwrap_or_else(|| model.clone());
    let mut results = Results::new(label, model, bench.prompts.describe(), seed);
    results.metadata.extend(args.output.metadata.iter().cloned());
    // Saved first and after each point, so that neither a bad path nor an interruption loses a measurement.
    files.save(&results)?;
    println!("{}: {}\n{}", results.model, results.workload, results::text_header());

    let limits = args.max_concurrency.iter().map(|&limit| Some(limit.get()));
    let mut first_error = None;
    for max_concurrency in limits.chain(args.max_concurrency.is_empty().then_some(None)) {
        for &rate in &args.request_rate {
            let load = Load { request_rate: rate.is_finite().then_some(rate), max_concurrency };
            let count = args.num_prompts.map_or(max_concurrency.map_or(256, |it| it.saturating_mul(4)), usize::from);
            let (point, error) = bench.measure(load, count).await?;
            print!("{}\n{}", point.text_row(), args.output.details(&point));
            first_error = first_error.or(error);
            results.points.push(point);
            files.save(&results)?;
        }
    }
    let failed: usize = results.points.iter().map(|point| point.failed).sum();
    if let Some(error) = first_error {
        bail!("{failed} requests failed; the first because {error:#}");
    }
    files.results().inspect(|path| eprintln!("wrote {}", path.display()));
    Ok(())
}

struct Benchmark {
    client: Arc<Client>,
    prompts: Prompts,
    /// For the arrival times.
    rng: Rng,
    /// Between a reply and the next turn.
    pause: Duration,
    percentiles: Vec<f64>,
    shows_progress: bool,
}

impl Benchmark {
    async fn warm_up(&mut self) -> Result<()> {
        loop {
            let mut first_turn = self.prompts.next_conversation();
            first_turn.truncate(1);
            let (_, Some(error)) = converse(&self.client, self.prompts.path(), first_turn, self.pause).await else {
                return Ok(());
            };
            ensure!(self.prompts.narrow_ids(), "the warm-up request failed: {error:#}");
        }
    }

    /// Measures one point of the sweep, and also gives the first error of its requests.
    async fn measure(&mut self, load: Load, count: usize) -> Result<(Point, Option<anyhow::Error>)> {
        let conversations: Vec<_> = (0..count).map(|_| self.prompts.next_conversation()).collect();
        let requests: usize = conversations.iter().map(Vec::len).sum();
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left")?;
        let progress = if self.shows_progress { ProgressBar::new(count as u64) } else { ProgressBar::hidden() };
        let progress = progress.with_style(style).with_message(load.to_string());
        let places = Arc::new(Semaphore::new(load.max_concurrency.unwrap_or(count).min(count)));
        let mut running = JoinSet::new();

        let began = Instant::now();
        for (conversation, due) in conversations.into_iter().zip(arrival_times(load.request_rate, count, &mut self.rng))
        {
            if due > began.elapsed() {
                tokio::time::sleep_until((began + due).into()).await;
            }
            let place = places.clone().acquire_owned().await?;
            let (client, progress) = (self.client.clone(), progress.clone());
            let (path, pause) = (self.prompts.path(), self.pause);
            running.spawn(async move {
                let outcome = converse(&client, path, conversation, pause).await;
                drop(place);
                progress.inc(1);
                outcome
            });
        }
        let outcomes = running.join_all().await;
        let duration = began.elapsed();
        progress.finish_and_clear();

        let timings: Vec<_> = outcomes.iter().flat_map(|(timings, _)| timings).collect();
        let point = Point::new(load, duration, &timings, requests - timings.len(), &self.percentiles);
        Ok((point, outcomes.into_iter().find_map(|(_, error)| error)))
    }
}

/// A Poisson process, stretched so that its mean rate is exactly the one asked for.
fn arrival_times(rate: Option<f64>, count: usize, rng: &mut Rng) -> Vec<Duration> {
    let gaps: Vec<f64> = (0..count).map(|_| -rng.f64().max(f64::MIN_POSITIVE).ln()).collect();
    let stretch = rate.map_or(0.0, |rate| count as f64 / rate / gaps.iter().sum::<f64>());
    let times = gaps.iter().scan(0.0, |time, gap| {
        *time += gap * stretch;
        Some(Duration::from_secs_f64(*time))
    });
    times.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrivals_keep_the_rate_asked_for() {
        let times = arrival_times(Some(4.0), 100, &mut Rng::with_seed(1));
        assert!(times.is_sorted() && (times[99].as_secs_f64() - 25.0).abs() < 1e-6);
        assert_eq!(arrival_times(None, 3, &mut Rng::with_seed(1)), [Duration::ZERO; 3]);
    }
}
