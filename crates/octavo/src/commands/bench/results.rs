//! A benchmark's figures, defined as `vllm bench serve` defines them, and their file.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

const FORMAT_VERSION: u64 = 1;

/// The headings of [`Point::cells`].
pub(super) const COLUMNS: [&str; 8] =
    ["load", "failed", "req/s", "output tok/s", "total tok/s", "TTFT ms", "TPOT ms", "ITL ms"];
pub(super) const LATENCY_CELL: &str = "mean / median / p99";
const WIDTHS: [usize; 8] = [20, 6, 7, 12, 11, 22, 20, 20];

/// One request that succeeded.
pub(super) struct RequestTiming {
    /// The time from sending to each chunk that carried tokens. There is at least one.
    pub(super) arrivals: Vec<Duration>,
    pub(super) input_tokens: u64,
    pub(super) output_tokens: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Results {
    version: u64,
    pub(super) label: String,
    pub(super) model: String,
    pub(super) workload: String,
    seed: u32,
    pub(super) points: Vec<Point>,
}

impl Results {
    pub(super) fn new(label: String, model: String, workload: String, seed: u32) -> Self {
        Self { version: FORMAT_VERSION, label, model, workload, seed, points: Vec::new() }
    }

    pub(super) fn write(&self, path: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(self)? + "\n";
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        let foreign = || format!("{} does not hold results of `octavo bench serve`", path.display());
        let results: Value = serde_json::from_str(&crate::read_text(path)?).with_context(foreign)?;
        let version = results["version"].as_u64().with_context(foreign)?;
        ensure!(version <= FORMAT_VERSION, "{} is in format {version}, which needs a newer octavo", path.display());
        serde_json::from_value(results).with_context(foreign)
    }
}

/// How hard one point of a sweep presses the server. A field that is `None` sets no limit.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Load {
    pub(super) request_rate: Option<f64>,
    pub(super) max_concurrency: Option<usize>,
}

impl fmt::Display for Load {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.request_rate, self.max_concurrency) {
            (None, None) => write!(out, "all at once"),
            (None, Some(clients)) => write!(out, "{clients} at once"),
            (Some(rate), None) => write!(out, "{rate}/s"),
            (Some(rate), Some(clients)) => write!(out, "{rate}/s, {clients} at once"),
        }
    }
}

/// The figures for one load. Throughputs are per second, and count only requests that succeeded.
#[derive(Serialize, Deserialize)]
pub(super) struct Point {
    #[serde(flatten)]
    pub(super) load: Load,
    completed: usize,
    pub(super) failed: usize,
    duration_s: f64,
    input_tokens: u64,
    output_tokens: u64,
    request_throughput: f64,
    pub(super) output_throughput: f64,
    total_token_throughput: f64,
    /// Time to first token, counted from sending.
    pub(super) ttft_ms: Option<Latency>,
    /// Time per output token: each request's time after its first token, divided by its other tokens.
    pub(super) tpot_ms: Option<Latency>,
    /// Inter-token latency: each gap between two chunks.
    pub(super) itl_ms: Option<Latency>,
}

impl Point {
    pub(super) fn new(load: Load, duration: Duration, timings: &[&RequestTiming], failed: usize) -> Self {
        let duration_s = duration.as_secs_f64();
        let input_tokens = timings.iter().map(|timing| timing.input_tokens).sum();
        let output_tokens = timings.iter().map(|timing| timing.output_tokens).sum();
        let tpot = |it: &&RequestTiming| {
            (it.arrivals[it.arrivals.len() - 1] - it.arrivals[0]).div_f64(it.output_tokens as f64 - 1.0)
        };
        Self {
            load,
            completed: timings.len(),
            failed,
            duration_s,
            input_tokens,
            output_tokens,
            request_throughput: timings.len() as f64 / duration_s,
            output_throughput: output_tokens as f64 / duration_s,
            total_token_throughput: (input_tokens + output_tokens) as f64 / duration_s,
            ttft_ms: Latency::of(timings.iter().map(|timing| timing.arrivals[0])),
            tpot_ms: Latency::of(timings.iter().filter(|timing| timing.output_tokens > 1).map(tpot)),
            itl_ms: Latency::of(timings.iter().flat_map(|it| it.arrivals.windows(2)).map(|pair| pair[1] - pair[0])),
        }
    }

    pub(super) fn cells(&self) -> [String; COLUMNS.len()] {
        let latency = |latency: Option<Latency>| {
            latency.map_or("-".into(), |it| [it.mean, it.median, it.p99].map(figure).join(" / "))
        };
        [
            self.load.to_string(),
            self.failed.to_string(),
            figure(self.request_throughput),
            figure(self.output_throughput),
            figure(self.total_token_throughput),
            latency(self.ttft_ms),
            latency(self.tpot_ms),
            latency(self.itl_ms),
        ]
    }

    pub(super) fn text_row(&self) -> String {
        text_line(&self.cells())
    }
}

pub(super) fn text_header() -> String {
    let notes = COLUMNS.map(|column| if column.ends_with(" ms") { LATENCY_CELL } else { "" });
    format!("{}\n{}", text_line(&COLUMNS), text_line(&notes))
}

fn text_line(cells: &[impl fmt::Display]) -> String {
    let figures = cells.iter().zip(WIDTHS).skip(1).map(|(cell, width)| format!("  {cell:>width$}"));
    format!("{:1$}", cells[0], WIDTHS[0]) + &figures.collect::<String>()
}

/// Formats a number with at least three significant digits.
fn figure(value: f64) -> String {
    format!("{value:.0$}", usize::from(value < 100.0) + usize::from(value < 10.0))
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Latency {
    mean: f64,
    pub(super) median: f64,
    pub(super) p99: f64,
}

impl Latency {
    fn of(samples: impl Iterator<Item = Duration>) -> Option<Self> {
        let mut ms: Vec<_> = samples.map(|sample| sample.as_nanos() as f64 / 1e6).collect();
        ms.sort_by(f64::total_cmp);
        let last = ms.len().checked_sub(1)? as f64;
        // Between two samples it interpolates, as NumPy does.
        let percentile = |share: f64| {
            let rank = share * last;
            let (below, above) = (ms[rank.floor() as usize], ms[rank.ceil() as usize]);
            below + (above - below) * rank.fract()
        };
        Some(Self { mean: ms.iter().sum::<f64>() / ms.len() as f64, median: percentile(0.5), p99: percentile(0.99) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_follow_vllm_s_definitions() {
        let timing = |ms: &[u64], output_tokens| RequestTiming {
            arrivals: ms.iter().copied().map(Duration::from_millis).collect(),
            input_tokens: 10,
            output_tokens,
        };
        // The first reply's last chunk holds three tokens.
        let timings = [&timing(&[100, 110, 140], 5), &timing(&[300], 1)];
        let point =
            Point::new(Load { request_rate: None, max_concurrency: Some(2) }, Duration::from_secs(2), &timings, 1);
        assert_eq!(
            point.cells(),
            ["2 at once", "1", "1.00", "3.00", "13.0", "200 / 200 / 298", "10.0 / 10.0 / 10.0", "20.0 / 20.0 / 29.8"]
        );
    }
}
