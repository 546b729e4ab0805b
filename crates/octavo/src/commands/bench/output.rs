//! What `octavo bench serve` prints beside its table, and the files that it writes.

use std::fmt::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::report;
use super::results::{Metric, Point, Results, figure};

#[derive(clap::Args)]
#[command(next_help_heading = "Results")]
pub(crate) struct OutputArgs {
    /// Names this run in reports [default: the model]
    #[arg(long)]
    pub(super) label: Option<String>,
    /// Write the results as JSON
    #[arg(short, long, visible_alias = "result-filename", value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write the results even with no --output, as bench-SEED.json or the next name that is free
    #[arg(long)]
    save_result: bool,
    /// The folder for the results, which is made if need be
    #[arg(long, value_name = "FOLDER")]
    result_dir: Option<PathBuf>,
    /// Write an HTML report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Notes to keep in the results
    #[arg(long, value_name = "KEY=VALUE", num_args = 1.., value_parser = note)]
    pub(super) metadata: Vec<(String, String)>,
    /// Print a line for each of these latencies
    #[arg(long, value_name = "METRICS", value_delimiter = ',')]
    percentile_metrics: Vec<Metric>,
    /// Percentiles to give beside the median and the 99th, such as 90,99.9
    #[arg(long, value_name = "PERCENTS", value_delimiter = ',', value_parser = percent)]
    pub(super) metric_percentiles: Vec<f64>,
}

fn note(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("expected KEY=VALUE")
}

fn percent(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|percent| (0.0..=100.0).contains(percent)).ok_or("expected a number from 0 to 100")
}

pub(super) struct OutputFiles {
    results: Option<PathBuf>,
    report: Option<PathBuf>,
}

impl OutputArgs {
    pub(super) fn files(&self, seed: u32, dataset: Option<&Path>) -> Result<OutputFiles> {
        let folder = self.result_dir.clone().unwrap_or_default();
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let numbered = (2..).map(|run| format!("bench-{seed}-{run}.json"));
        let mut names = std::iter::once(format!("bench-{seed}.json")).chain(numbered).map(|name| folder.join(name));
        let results = match &self.output {
            Some(name) => Some(folder.join(name)),
            None if self.save_result || self.result_dir.is_some() => names.find(|path| !path.exists()),
            None => None,
        };
        let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let overwrites = |dataset| results.as_deref().and_then(identity) == Some(dataset);
        ensure!(
            !dataset.and_then(identity).is_some_and(overwrites),
            "--output would overwrite the data set; choose another file"
        );
        self.report.as_deref().map_or(Ok(()), report::ensure_holds_no_data)?;
        Ok(OutputFiles { results, report: self.report.clone() })
    }

    /// The lines that go below a point's row, each with its line end.
    pub(super) fn details(&self, point: &Point) -> String {
        let metrics = match self.percentile_metrics.as_slice() {
            [] if !self.metric_percentiles.is_empty() => &[Metric::Ttft, Metric::Tpot, Metric::Itl],
            metrics => metrics,
        };
        let later = point.later_ttft_ms.as_ref().map(|latency| ("TTFT after the first turn", latency));
        let asked = metrics.iter().filter_map(|&metric| Some((metric.name(), point.latency(metric)?)));
        let mut text = String::new();
        for (name, latency) in asked.chain(later) {
            let _ = writeln!(text, "  {name}, ms: {latency}");
        }
        if let Some(share) = point.cached_share().filter(|_| later.is_some()) {
            let _ = writeln!(text, "  prompt tokens from the cache: {}%", figure(100.0 * share));
        }
        text
    }
}

impl OutputFiles {
    pub(super) fn save(&self, results: &Results) -> Result<()> {
        self.results.iter().try_for_each(|path| results.write(path))?;
        self.report.iter().try_for_each(|path| report::write(std::slice::from_ref(results), path))
    }

    pub(super) fn results(&self) -> Option<&Path> {
        self.results.as_deref()
    }
}
