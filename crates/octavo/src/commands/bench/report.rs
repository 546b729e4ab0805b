//! `octavo bench report`: one HTML file of charts and tables, with no script and no outside request.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::results::{COLUMNS, LATENCY_CELL, Point, Results};

/// A chart's title, and the latency that it plots.
type Measure = (&'static str, fn(&Point) -> Option<f64>);

const MEASURES: [Measure; 4] = [
    ("Time per output token, median", |point| point.tpot_ms.map(|it| it.median)),
    ("Inter-token latency, p99", |point| point.itl_ms.map(|it| it.p99)),
    ("Time to first token, median", |point| point.ttft_ms.map(|it| it.median)),
    ("Time to first token, p99", |point| point.ttft_ms.map(|it| it.p99)),
];

/// The Okabe-Ito palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

/// The plotting area's edges, within a picture of 520 by 320.
const LEFT: f64 = 64.0;
const RIGHT: f64 = 496.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 272.0;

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
    let runs: Vec<_> = args.results.iter().map(|path| Results::read(path)).collect::<Result<_>>()?;
    write(&runs, &args.output)?;
    println!("wrote {}", args.output.display());
    Ok(())
}

pub(super) fn write(runs: &[Results], path: &Path) -> Result<()> {
    let legend: String = coloured(runs).map(|(run, colour)| name(run, colour)).collect();
    let charts: String = MEASURES.iter().map(|measure| chart(runs, measure)).collect();
    let tables: String = coloured(runs).map(|(run, colour)| table(run, colour)).collect();
    let page = format!(
        include_str!("report.html"),
        style = include_str!("report.css"),
        legend = legend,
        charts = charts,
        tables = tables
    );
    std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))
}

fn coloured(runs: &[Results]) -> impl Iterator<Item = (&Results, &'static str)> {
    runs.iter().zip(COLOURS.into_iter().cycle())
}

fn name(run: &Results, colour: &str) -> String {
    format!(r#"<span><i style="background:{colour}"></i>{}</span>"#, escape(&run.label))
}

fn table(run: &Results, colour: &str) -> String {
    let row = |tag: &str, cells: [String; _]| {
        format!("<tr>{}</tr>\n", cells.map(|it| format!("<{tag}>{it}</{tag}>")).concat())
    };
    let head = row("th", COLUMNS.map(String::from));
    let body = run.points.iter().map(|point| row("td", point.cells()));
    let about = format!("{}: {}. Latencies are {LATENCY_CELL}.", escape(&run.model), escape(&run.workload));
    format!("<h2>{}</h2><p>{about}</p><table>{head}{}</table>\n", name(run, colour), body.collect::<String>())
}

fn chart(runs: &[Results], (title, latency): &Measure) -> String {
    let all_points = || runs.iter().flat_map(|run| &run.points);
    let across = Axis::covering(all_points().map(|point| point.output_throughput), LEFT, RIGHT);
    let up = Axis::covering(all_points().filter_map(latency), BOTTOM, TOP);
    let mut svg = String::new();
    for (x, label) in across.ticks() {
        svg += &format!(r#"<path d="M{x:.1} {TOP}V{BOTTOM}"/><text x="{x:.1}" y="290">{label}</text>"#);
    }
    for (y, label) in up.ticks() {
        svg += &format!(r#"<path d="M{LEFT} {y:.1}H{RIGHT}"/><text class="up" x="56" y="{y:.1}">{label}</text>"#);
    }
    for (run, colour) in coloured(runs) {
        let mut line = String::new();
        for (point, ms) in run.points.iter().filter_map(|point| Some((point, latency(point)?))) {
            let (x, y) = (across.place(point.output_throughput), up.place(ms));
            let tip =
                format!("{}, {}: {:.0} tok/s, {ms:.2} ms", escape(&run.label), point.load, point.output_throughput);
            svg += &format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="{colour}"><title>{tip}</title></circle>"#);
            line += &format!("{x:.1},{y:.1} ");
        }
        svg += &format!(r#"<polyline points="{line}" stroke="{colour}"/>"#);
    }
    svg += r#"<text x="280" y="312">output tokens a second</text>"#;
    format!(r#"<figure><figcaption>{title}, ms</figcaption><svg viewBox="0 0 520 320">{svg}</svg></figure>"#) + "\n"
}

/// A linear scale from zero, with round ticks.
struct Axis {
    step: f64,
    steps: u32,
    from: f64,
    to: f64,
}

impl Axis {
    fn covering(values: impl Iterator<Item = f64>, from: f64, to: f64) -> Self {
        let largest = values.fold(0.001, f64::max);
        let decade = 10f64.powf((largest / 6.0).log10().floor());
        let step = decade * [1.0, 2.0, 5.0].into_iter().find(|it| it * decade * 6.0 >= largest).unwrap_or(10.0);
        Self { step, steps: (largest / step).ceil() as u32, from, to }
    }

    fn place(&self, value: f64) -> f64 {
        self.from + (self.to - self.from) * value / (self.step * f64::from(self.steps))
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.step.log10().floor()).max(0.0) as usize;
        let values = (0..=self.steps).map(|tick| f64::from(tick) * self.step);
        values.map(move |value| (self.place(value), format!("{value:.decimals$}")))
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
