//! `octavo bench report`: one HTML file of charts and tables, with no script and no outside request.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::chart;
use super::results::{COLUMNS, LATENCY_CELL, Latency, Metric, Point, Results, figure};

/// A chart's title, and the latency that it plots.
type Measure = (&'static str, Metric, fn(&Latency) -> f64);

const MEASURES: [Measure; 4] = [
    ("Time per output token, median", Metric::Tpot, |latency| latency.median),
    ("Inter-token latency, p99", Metric::Itl, |latency| latency.p99),
    ("Time to first token, median", Metric::Ttft, |latency| latency.median),
    ("Time to first token, p99", Metric::Ttft, |latency| latency.p99),
];

/// A column that a table has only if one of its points has the figure.
type OptionalColumn = (&'static str, fn(&Point) -> Option<String>);

const OPTIONAL_COLUMNS: [OptionalColumn; 2] = [
    ("later TTFT ms", |point| point.later_ttft_ms.as_ref().map(Latency::cell)),
    ("cached", |point| point.cached_share().filter(|&share| share > 0.0).map(|share| figure(100.0 * share) + "%")),
];

/// The Okabe-Ito palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

#[derive(clap::Args)]
pub(crate) struct ReportArgs {
    /// Files from `octavo bench serve --output`
    #[arg(required = true)]
    results: Vec<PathBuf>,
    /// The page to write
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
}

pub(super) fn run(args: &ReportArgs) -> Result<()> {
    let mut runs: Vec<_> = args.results.iter().map(|path| Results::read(path)).collect::<Result<_>>()?;
    tell_apart(&mut runs, &args.results);
    write(&runs, &args.output)?;
    println!("wrote {}", args.output.display());
    Ok(())
}

/// Runs that share a label get their files' names too, and numbers where those are also the same.
fn tell_apart(runs: &mut [Results], paths: &[PathBuf]) {
    let labels: Vec<_> = runs.iter().map(|run| run.label.clone()).collect();
    let mut taken = HashSet::new();
    for (run, path) in runs.iter_mut().zip(paths) {
        if labels.iter().filter(|&label| *label == run.label).count() > 1 {
            run.label += &format!(" ({})", path.file_name().unwrap_or_default().display());
        }
        let name = run.label.clone();
        for number in 2.. {
            if taken.insert(run.label.clone()) {
                break;
            }
            run.label = format!("{name} {number}");
        }
    }
}

/// A report can be made again, but the results or the data set that it would replace cannot.
pub(super) fn ensure_holds_no_data(path: &Path) -> Result<()> {
    let is_json = path.is_file() && crate::read_text(path).is_ok_and(|text| text.trim_start().starts_with(['{', '[']));
    ensure!(!is_json, "{} holds JSON, which the report would overwrite; name an HTML file", path.display());
    Ok(())
}

pub(super) fn write(runs: &[Results], path: &Path) -> Result<()> {
    ensure_holds_no_data(path)?;
    let legend: String = coloured(runs).map(|(run, colour)| name(run, colour)).collect();
    let charts = MEASURES.map(|(title, metric, statistic)| {
        let svg = chart::draw(runs, |point| point.latency(metric).map(statistic));
        format!("<figure><figcaption>{title}, ms</figcaption>{svg}</figure>\n")
    });
    let tables: String = coloured(runs).map(|(run, colour)| table(run, colour)).collect();
    let page = format!(
        include_str!("report.html"),
        style = include_str!("report.css"),
        legend = legend,
        failures = failures(runs),
        charts = charts.concat(),
        tables = tables
    );
    std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))
}

pub(super) fn coloured(runs: &[Results]) -> impl Iterator<Item = (&Results, &'static str)> {
    runs.iter().zip(COLOURS.into_iter().cycle())
}

fn name(run: &Results, colour: &str) -> String {
    format!(r#"<span><i style="background:{colour}"></i>{}</span>"#, escape(&run.label))
}

/// This also covers a load that has no place in the charts, because all of its requests failed.
fn failures(runs: &[Results]) -> String {
    let item = |run: &Results, point: &Point| {
        Some(format!("<li>{}, {}: {}</li>", escape(&run.label), point.load, point.failures()?))
    };
    let items: String = runs.iter().flat_map(|run| run.points.iter().filter_map(|point| item(run, point))).collect();
    if items.is_empty() {
        return items;
    }
    format!(
        "<aside>Requests failed at these loads. A cross (✕) shows only the rest, so do not compare it.<ul>{items}</ul></aside>"
    )
}

fn table(run: &Results, colour: &str) -> String {
    let is_filled = |(_, cell): &&OptionalColumn| run.points.iter().any(|point| cell(point).is_some());
    let optional: Vec<_> = OPTIONAL_COLUMNS.iter().filter(is_filled).collect();
    let headings = COLUMNS.iter().chain(optional.iter().map(|(heading, _)| heading));
    let mut rows = format!("<tr>{}</tr>\n", String::from_iter(headings.map(|it| format!("<th>{it}</th>"))));
    let mut points = Vec::from_iter(&run.points);
    points.sort_by(|one, other| one.load.compare(&other.load));
    for point in points {
        let cells = point.cells().into_iter().chain(optional.iter().map(|(_, cell)| cell(point).unwrap_or("-".into())));
        let class = if point.failed > 0 { r#" class="bad""# } else { "" };
        rows += &format!("<tr{class}>{}</tr>\n", String::from_iter(cells.map(|it| format!("<td>{it}</td>"))));
    }
    let notes: String = run.metadata.iter().map(|(key, value)| format!("; {key}={value}")).collect();
    let about = escape(&format!("{}: {}{notes}. Latencies are {LATENCY_CELL}.", run.model, run.workload));
    format!("<h2>{}</h2><p>{about}</p><div class=\"wide\"><table>{rows}</table></div>\n", name(run, colour))
}

pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
