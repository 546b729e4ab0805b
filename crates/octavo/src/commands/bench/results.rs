//! A benchmark's figures, defined as `vllm bench serve` defines them, and their file.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A key that a reader can do without is added with a default, and needs no new version.
const FORMAT_VERSION: u64 = 1;

/// The headings of [`Point::cells`].
pub(super) const COLUMNS: [&str; 8] =
    ["load", "failed", "req/s", "output tok/s", "total tok/s", "TTFT ms", "TPOT ms", "ITL ms"];
pub(super) const LATENCY_CELL: &str = "mean / median / p99";
const WIDTHS: [usize; 8] = [20, 6, 7, 12, 11, 22, 20, 20];

/// One request that succeeded.
pub(super) struct RequestTiming {
    /// Its place in its conversation, from zero.
    pub(super) turn: usize,
    /// The time from sending to each chunk that carried tokens. There is at least one.
    pub(super) arrivals: Vec<Duration>,
    pub(super) input_tokens: u64,
    pub(super) output_tokens: u64,
    /// None if the server does not say.
    pub(super) cached_tokens: Option<u64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Metric {
    Ttft,
    Tpot,
    Itl,
    E2el,
}

impl Metric {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Ttft => "TTFT",
            Self::Tpot => "TPOT",
            Self::Itl => "ITL",
            Self::E2el => "E2EL",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Results {
    version: u64,
    pub(super) label: String,
    pub(super) model: String,
    pub(super) workload: String,
    seed: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) metadata: BTreeMap<String, String>,
    pub(super) points: Vec<Point>,
}

impl Results {
    pub(super) fn new(label: String, model: String, workload: String, seed: u32) -> Self {
        Self { version: FORMAT_VERSION, label, model, workload, seed, metadata: BTreeMap::new(), points: Vec::new() }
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

impl Load {
    /// Orders by concurrency and then by rate, with no limit as the highest.
    pub(super) fn compare(&self, other: &Self) -> Ordering {
        let clients = |load: &Self| load.max_concurrency.unwrap_or(usize::MAX);
        let rate = |load: &Self| load.request_rate.unwrap_or(f64::INFINITY);
        clients(self).cmp(&clients(other)).then(rate(self).total_cmp(&rate(other)))
    }

    /// For a label in a chart.
    pub(super) fn short(&self) -> String {
        match (self.request_rate, self.max_concurrency) {
            (None, Some(clients)) => format!("c{clients}"),
            (Some(rate), Some(clients)) => format!("{rate}/s, c{clients}"),
            (_, None) => self.to_string(),
        }
    }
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
    ttft_ms: Option<Latency>,
    /// Time per output token: each request's time after its first token, divided by its other tokens.
    tpot_ms: Option<Latency>,
    /// Inter-token latency: each gap between two chunks.
    itl_ms: Option<Latency>,
    /// End-to-end latency: from sending to the last token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    e2el_ms: Option<Latency>,
    /// The time to first token of the turns that follow a conversation's first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) later_ttft_ms: Option<Latency>,
    /// Those of `input_tokens` that the server says it took from its prefix cache.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    cached_tokens: Option<u64>,
}

impl Point {
    pub(super) fn new(
        load: Load,
        duration: Duration,
        timings: &[&RequestTiming],
        failed: usize,
        percentiles: &[f64],
    ) -> Self {
        let duration_s = duration.as_secs_f64();
        let input_tokens = timings.iter().map(|timing| timing.input_tokens).sum();
        let output_tokens = timings.iter().map(|timing| timing.output_tokens).sum();
        let ttft = |it: &&RequestTiming| it.arrivals[0];
        let e2el = |it: &&RequestTiming| it.arrivals[it.arrivals.len() - 1];
        let tpot = |it: &&RequestTiming| (e2el(it) - ttft(it)).div_f64(it.output_tokens as f64 - 1.0);
        let gaps = timings.iter().flat_map(|it| it.arrivals.windows(2)).map(|pair| pair[1] - pair[0]);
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
            ttft_ms: Latency::of(timings.iter().map(ttft), percentiles),
            tpot_ms: Latency::of(timings.iter().filter(|timing| timing.output_tokens > 1).map(tpot), percentiles),
            itl_ms: Latency::of(gaps, percentiles),
            e2el_ms: Latency::of(timings.iter().map(e2el), percentiles),
            later_ttft_ms: Latency::of(timings.iter().filter(|timing| timing.turn > 0).map(ttft), percentiles),
            cached_tokens: timings.iter().filter_map(|timing| timing.cached_tokens).reduce(|sum, tokens| sum + tokens),
        }
    }

    pub(super) fn latency(&self, metric: Metric) -> Option<&Latency> {
        match metric {
            Metric::Ttft => self.ttft_ms.as_ref(),
            Metric::Tpot => self.tpot_ms.as_ref(),
            Metric::Itl => self.itl_ms.as_ref(),
            Metric::E2el => self.e2el_ms.as_ref(),
        }
    }

    pub(super) fn cached_share(&self) -> Option<f64> {
        self.cached_tokens.map(|cached| cached as f64 / self.input_tokens.max(1) as f64)
    }

    /// Such as "60 of 64 failed", if any did.
    pub(super) fn failures(&self) -> Option<String> {
        (self.failed > 0).then(|| format!("{} of {} failed", self.failed, self.failed.saturating_add(self.completed)))
    }

    pub(super) fn cells(&self) -> [String; COLUMNS.len()] {
        let latency = |metric| self.latency(metric).map_or("-".into(), Latency::cell);
        [
            self.load.to_string(),
            self.failed.to_string(),
            figure(self.request_throughput),
            figure(self.output_throughput),
            figure(self.total_token_throughput),
            latency(Metric::Ttft),
            latency(Metric::Tpot),
            latency(Metric::Itl),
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
pub(super) fn figure(value: f64) -> String {
    format!("{value:.0$}", usize::from(value < 100.0) + usize::from(value < 10.0))
}

#[derive(Serialize, Deserialize)]
pub(super) struct Latency {
    mean: f64,
    pub(super) median: f64,
    pub(super) p99: f64,
    /// Any others that were asked for, as pairs of a percentage and a time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    percentiles: Vec<(f64, f64)>,
}

impl fmt::Display for Latency {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "mean {}, median {}", figure(self.mean), figure(self.median))?;
        let mut percentiles = [self.percentiles.as_slice(), &[(99.0, self.p99)]].concat();
        percentiles.sort_by(|one, other| one.0.total_cmp(&other.0));
        percentiles.dedup();
        percentiles.iter().try_for_each(|&(percent, ms)| write!(out, ", p{percent} {}", figure(ms)))
    }
}

impl Latency {
    fn of(samples: impl Iterator<Item = Duration>, percentiles: &[f64]) -> Option<Self> {
        let mut ms: Vec<_> = samples.map(|sample| sample.as_nanos() as f64 / 1e6).collect();
        ms.sort_by(f64::total_cmp);
        let last = ms.len().checked_sub(1)? as f64;
        // Between two samples it interpolates, as NumPy does.
        let percentile = |percent: f64| {
            let rank = percent / 100.0 * last;
            let (below, above) = (ms[rank.floor() as usize], ms[rank.ceil() as usize]);
            below + (above - below) * rank.fract()
        };
        Some(Self {
            mean: ms.iter().sum::<f64>() / ms.len() as f64,
            median: percentile(50.0),
            p99: percentile(99.0),
            percentiles: percentiles.iter().map(|&percent| (percent, percentile(percent))).collect(),
        })
    }

    pub(super) fn cell(&self) -> String {
        [self.mean, self.median, self.p99].map(figure).join(" / ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_follow_vllm_s_definitions() {
        let timing = |ms: &[u64], output_tokens| RequestTiming {
            turn: 0,
            cached_tokens: None,
            arrivals: ms.iter().copied().map(Duration::from_millis).collect(),
            input_tokens: 10,
            output_tokens,
        };
        // The first reply's last chunk holds three tokens.
        let timings = [&timing(&[100, 110, 140], 5), &timing(&[300], 1)];
        let point = Point::new(
            Load { request_rate: None, max_concurrency: Some(2) },
            Duration::from_secs(2),
            &timings,
            1,
            &[99.0, 25.0],
        );
        assert_eq!(
            point.cells(),
            ["2 at once", "1", "1.00", "3.00", "13.0", "200 / 200 / 298", "10.0 / 10.0 / 10.0", "20.0 / 20.0 / 29.8"]
        );
        assert_eq!(point.e2el_ms.unwrap().to_string(), "mean 220, median 220, p25 180, p99 298");
    }

    #[test]
    fn the_first_release_s_results_open_whole() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/stored/bench-v1.json");
        let stored: Value = serde_json::from_str(&crate::read_text(&path).unwrap()).unwrap();
        assert_eq!(serde_json::to_value(Results::read(&path).unwrap()).unwrap(), stored);
    }
}
