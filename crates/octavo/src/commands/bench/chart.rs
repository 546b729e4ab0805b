//! One latency against throughput, as SVG.

use super::report::{coloured, escape};
use super::results::{Point, Results};

/// The picture, and the edges of the plotting area within it.
const WIDTH: f64 = 420.0;
const HEIGHT: f64 = 290.0;
const LEFT: f64 = 46.0;
const RIGHT: f64 = 400.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = 248.0;

/// About the room that a letter of a dot's label takes.
const LETTER_WIDTH: f64 = 5.8;
const LETTER_HEIGHT: f64 = 11.0;
const DOT_RADIUS: f64 = 4.0;

pub(super) fn draw(runs: &[Results], latency: impl Fn(&Point) -> Option<f64>) -> String {
    let all_points = || runs.iter().flat_map(|run| &run.points);
    let across = Axis::covering(all_points().map(|point| point.output_throughput), LEFT, RIGHT);
    let up = Axis::covering(all_points().filter_map(&latency), BOTTOM, TOP);
    let place = |point: &Point| Some((across.place(point.output_throughput), up.place(latency(point)?)));
    let mut svg = grid(&across, &up);
    let mut labels = Labels::around(all_points().filter_map(place));
    for (run, colour) in coloured(runs) {
        svg += &format!(r#"<g color="{colour}">"#);
        for line in lines(&run.points) {
            let corners: Vec<_> = line.into_iter().filter_map(place).map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
            svg += &format!(r#"<polyline points="{}"/>"#, corners.join(" "));
        }
        for point in &run.points {
            let (Some((x, y)), Some(ms)) = (place(point), latency(point)) else { continue };
            let failures = point.failures().map_or(String::new(), |failures| format!(": {failures}"));
            let figures = format!("{:.0} tok/s, {ms:.2} ms", point.output_throughput);
            let tip = format!("<title>{}, {}{failures}; {figures}</title>", escape(&run.label), point.load);
            svg += &match point.failed {
                0 => format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="{DOT_RADIUS}">{tip}</circle>"#),
                _ => format!(r#"<path class="failed" d="M{x:.1} {y:.1}m-4 -4l8 8m0 -8l-8 8">{tip}</path>"#),
            };
            let text = format!("{}{failures}", point.load.short());
            let (x, y) = labels.place(x, y, &text);
            let class = if point.failed == 0 { "load" } else { "load bad" };
            svg += &format!(r#"<text class="{class}" x="{x:.1}" y="{y:.1}">{text}</text>"#);
        }
        svg += "</g>";
    }
    format!(r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}">{svg}</svg>"#)
}

fn grid(across: &Axis, up: &Axis) -> String {
    let middle = (LEFT + RIGHT) / 2.0;
    let mut svg = format!(r#"<text x="{middle}" y="{}">output tokens a second</text>"#, HEIGHT - 10.0);
    for (x, label) in across.ticks() {
        svg += &format!(r#"<path d="M{x:.1} {TOP}V{BOTTOM}"/><text x="{x:.1}" y="{}">{label}</text>"#, BOTTOM + 14.0);
    }
    for (y, label) in up.ticks() {
        svg += &format!(
            r#"<path d="M{LEFT} {y:.1}H{RIGHT}"/><text class="up" x="{}" y="{y:.1}">{label}</text>"#,
            LEFT - 6.0
        );
    }
    svg
}

/// The points to join, from the lightest load to the heaviest. A sweep of rates has a line for each concurrency.
/// A point with failures joins none, since its figures are of the survivors alone.
fn lines(points: &[Point]) -> Vec<Vec<&Point>> {
    let sweeps_rates = points.iter().any(|point| point.load.request_rate != points[0].load.request_rate);
    let mut sound: Vec<_> = points.iter().filter(|point| point.failed == 0).collect();
    sound.sort_by(|one, other| one.load.compare(&other.load));
    let on_one_line =
        |one: &&Point, next: &&Point| !sweeps_rates || one.load.max_concurrency == next.load.max_concurrency;
    sound.chunk_by(on_one_line).map(<[_]>::to_vec).collect()
}

/// A rectangle's centre, and half of its width and height.
#[derive(Clone, Copy)]
struct Area {
    x: f64,
    y: f64,
    half_width: f64,
    half_height: f64,
}

impl Area {
    fn overlaps(&self, other: &Self) -> bool {
        (self.x - other.x).abs() < self.half_width + other.half_width
            && (self.y - other.y).abs() < self.half_height + other.half_height
    }
}

/// Puts each label on the side of its dot where it covers the fewest dots and earlier labels.
struct Labels {
    taken: Vec<Area>,
}

impl Labels {
    fn around(dots: impl Iterator<Item = (f64, f64)>) -> Self {
        Self { taken: dots.map(|(x, y)| Area { x, y, half_width: DOT_RADIUS, half_height: DOT_RADIUS }).collect() }
    }

    /// Gives the label's centre.
    fn place(&mut self, x: f64, y: f64, text: &str) -> (f64, f64) {
        let (half_width, half_height) = (text.chars().count() as f64 * LETTER_WIDTH / 2.0, LETTER_HEIGHT / 2.0);
        let sides = [(0., -1.), (0., 1.), (1., 0.), (-1., 0.), (-1., -1.), (1., 1.), (1., -1.), (-1., 1.), (0., -2.2)];
        let areas = sides.map(|(right, down)| Area {
            x: (x + right * (half_width + DOT_RADIUS + 2.0)).min(WIDTH - half_width).max(LEFT + half_width),
            y: (y + down * (half_height + DOT_RADIUS + 2.0)).clamp(half_height, BOTTOM - half_height),
            half_width,
            half_height,
        });
        let covered = |area: &Area| self.taken.iter().filter(|taken| taken.overlaps(area)).count();
        let best = areas.into_iter().min_by_key(covered).unwrap_or(areas[0]);
        self.taken.push(best);
        (best.x, best.y)
    }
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
