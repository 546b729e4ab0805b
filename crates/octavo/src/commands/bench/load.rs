//! `octavo bench serve`: sends requests at each rate and concurrency, and times their chunks.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::prompts::{PromptArgs, Prompts};
use super::report;
use super::results::{self, Load, Point, RequestTiming, Results};
use crate::client::{Client, ClientArgs};

#[derive(clap::Args)]
pub(crate) struct LoadArgs {
    /// Requests a second, at random (Poisson) times; `inf` sends them all at once. A list is a sweep
    #[arg(long, value_name = "RATES", value_delimiter = ',', default_value = "inf", value_parser = rate)]
    request_rate: Vec<f64>,
    /// The most requests in flight. A list is a sweep [default: no limit]
    #[arg(long, value_name = "COUNTS", value_delimiter = ',')]
    max_concurrency: Vec<NonZeroUsize>,
    /// Requests at each point of the sweep [default: 4 for each concurrent client, or else 256]
    #[arg(long, value_name = "COUNT")]
    num_prompts: Option<NonZeroUsize>,
    /// Fixes prompts and arrival times; a second run with one seed can hit the prefix cache [default: random]
    #[arg(long)]
    seed: Option<u32>,
    /// Names this run in reports [default: the model]
    #[arg(long)]
    label: Option<String>,
    /// Write the results as JSON
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write an HTML report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    prompts: PromptArgs,
    #[command(flatten)]
    server: ClientArgs,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&rate| rate >= 0.001).ok_or("expected a number from 0.001 up, or `inf`")
}

pub(super) async fn run(args: LoadArgs) -> Result<()> {
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..));
    let mut rng = Rng::with_seed(seed.into());
    let mut prompts = Prompts::new(args.prompts, rng.fork())?;
    let client = Arc::new(Client::connect(args.server).await?);
    while let Err(error) = time_request(&client, prompts.path(), prompts.next_body()).await {
        ensure!(prompts.narrow_ids(), "the warm-up request failed: {error:#}");
    }

    let label = args.label.unwrap_or_else(|| client.model.clone());
    let mut results = Results::new(label, client.model.clone(), prompts.describe(), seed);
    let save = |results: &Results| -> Result<()> {
        args.output.iter().try_for_each(|path| results.write(path))?;
        args.report.iter().try_for_each(|path| report::write(std::slice::from_ref(results), path))
    };
    // Saved first and after each point, so that neither a bad path nor an interruption loses a measurement.
    save(&results)?;
    println!("{}: {}\n{}", results.model, results.workload, results::text_header());

    let limits = args.max_concurrency.iter().map(|&limit| Some(limit.get()));
    let mut first_error = None;
    for max_concurrency in limits.chain(args.max_concurrency.is_empty().then_some(None)) {
        for &rate in &args.request_rate {
            let load = Load { request_rate: rate.is_finite().then_some(rate), max_concurrency };
            let count = args.num_prompts.map_or(max_concurrency.map_or(256, |it| it.saturating_mul(4)), usize::from);
            let (point, error) = measure(&client, &mut prompts, load, count, &mut rng).await?;
            println!("{}", point.text_row());
            first_error = first_error.or(error);
            results.points.push(point);
            save(&results)?;
        }
    }
    let failed: usize = results.points.iter().map(|point| point.failed).sum();
    first_error.map_or(Ok(()), |error| bail!("{failed} requests failed; the first because {error:#}"))
}

/// Measures one point of the sweep, and also gives the first error of its requests.
async fn measure(
    client: &Arc<Client>,
    prompts: &mut Prompts,
    load: Load,
    count: usize,
    rng: &mut Rng,
) -> Result<(Point, Option<anyhow::Error>)> {
    let bodies: Vec<_> = (0..count).map(|_| prompts.next_body()).collect();
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left")?;
    let progress = ProgressBar::new(count as u64).with_style(style).with_message(load.to_string());
    let places = Arc::new(Semaphore::new(load.max_concurrency.unwrap_or(count).min(count)));
    let mut requests = JoinSet::new();

    let began = Instant::now();
    for (body, due) in bodies.into_iter().zip(arrival_times(load.request_rate, count, rng)) {
        if due > began.elapsed() {
            tokio::time::sleep_until((began + due).into()).await;
        }
        let place = places.clone().acquire_owned().await?;
        let client = client.clone();
        let path = prompts.path();
        let progress = progress.clone();
        requests.spawn(async move {
            let timing = time_request(&client, path, body).await;
            drop(place);
            progress.inc(1);
            timing
        });
    }
    let outcomes = requests.join_all().await;
    let duration = began.elapsed();
    progress.finish_and_clear();

    let timings: Vec<_> = outcomes.iter().flatten().collect();
    let point = Point::new(load, duration, &timings, count - timings.len());
    Ok((point, outcomes.into_iter().find_map(Result::err)))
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

async fn time_request(client: &Client, path: &str, body: Value) -> Result<RequestTiming> {
    let sent = Instant::now();
    let mut chunks = client.stream(path, body).await?;
    let mut arrivals = Vec::new();
    let mut usage = Value::Null;
    while let Some(mut chunk) = chunks.next().await? {
        if chunk["choices"].get(0).is_some_and(|choice| !only_names_the_role(choice)) {
            arrivals.push(sent.elapsed());
        }
        if let Some(counts) = chunk.get_mut("usage").filter(|counts| counts.is_object()) {
            usage = counts.take();
        }
    }
    ensure!(!arrivals.is_empty(), "the reply held no token");
    let count = |name: &str| usage[name].as_u64().context("the server's stream reports no usage");
    Ok(RequestTiming { arrivals, input_tokens: count("prompt_tokens")?, output_tokens: count("completion_tokens")? })
}

fn only_names_the_role(choice: &Value) -> bool {
    let Some(delta) = choice["delta"].as_object().filter(|_| choice["finish_reason"].is_null()) else { return false };
    let is_empty = |value: &Value| value.is_null() || value == "";
    delta.get("role").is_some_and(Value::is_string) && delta.iter().all(|(key, value)| key == "role" || is_empty(value))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn arrivals_keep_the_rate_asked_for() {
        let times = arrival_times(Some(4.0), 100, &mut Rng::with_seed(1));
        assert!(times.is_sorted() && (times[99].as_secs_f64() - 25.0).abs() < 1e-6);
        assert_eq!(arrival_times(None, 3, &mut Rng::with_seed(1)), [Duration::ZERO; 3]);
    }

    #[test]
    fn a_chunk_that_only_names_the_role_is_not_a_token() {
        assert!(only_names_the_role(&json!({"delta": {"role": "assistant", "content": ""}})));
        assert!(!only_names_the_role(&json!({"delta": {"role": "assistant", "content": "a"}})));
        assert!(!only_names_the_role(&json!({"text": ""})));
    }
}
