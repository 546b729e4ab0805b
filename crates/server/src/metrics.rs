//! Metrics under vLLM's names and with its bucket edges, so that its dashboards and routers work unchanged.

use std::borrow::Cow;
use std::fmt;
use std::sync::Weak;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use octavo_engine::{STEP_TIME_BUCKETS, STEP_TOKEN_BUCKETS, Stats, StepStats};
use octavo_protocol::Capacity;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::{MetricType, TypedMetric};
use prometheus_client::registry::Registry;

use crate::PlanMetrics;
use crate::request_metrics::RequestMetrics;
use crate::state::{App, Served};

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub(crate) struct HttpMetrics {
    errors: Family<[(&'static str, u16); 1], Counter>,
}

impl HttpMetrics {
    pub(crate) fn count_error(&self, status: StatusCode) {
        self.errors.get_or_create(&[("status", status.as_u16())]).inc();
    }
}

pub(crate) struct ModelMetrics {
    /// One for each data-parallel rank.
    pub requests: Vec<RequestMetrics>,
    pub grammar_workers: Gauge,
    stopped_grammars: Family<[(&'static str, &'static str); 1], Counter>,
    plan: PlanMetrics,
}

impl ModelMetrics {
    pub(crate) fn new(capacity: &Capacity, plan: PlanMetrics) -> Self {
        let metrics = Self {
            requests: (0..capacity.dp_ranks).map(|_| RequestMetrics::new(capacity.context_tokens)).collect(),
            grammar_workers: Gauge::default(),
            stopped_grammars: Family::default(),
            plan,
        };
        // A rate needs the zero before the first event.
        for cause in ["time", "memory", "crash"] {
            drop(metrics.stopped_grammars.get_or_create(&[("cause", cause)]));
        }
        metrics
    }

    pub(crate) fn count_stopped_grammar(&self, cause: &'static str) {
        self.stopped_grammars.get_or_create(&[("cause", cause)]).inc();
    }
}

/// Everything, in OpenMetrics text. While the model loads, that is only octavo's own.
pub(crate) fn render(app: &App) -> Result<String, fmt::Error> {
    let mut registry = Registry::default();
    let build = vec![("version", env!("CARGO_PKG_VERSION").into())];
    registry.register("octavo_build_info", "This build", facts([build]));
    registry.register("octavo_ready", "1 when taking requests", ConstGauge::new(i64::from(app.ready().is_ok())));
    registry.register("octavo_http_errors", "Requests answered with an error status", app.metrics.errors.clone());
    let help = "The memory set aside for requests that are not yet queued";
    registry.register("octavo_prepare_bytes", help, ConstGauge::new(app.budget.used_bytes() as i64));
    let dropped = ConstCounter::new((app.settings.dropped_log_lines)());
    registry.register("octavo_log_lines_dropped", "Lines that stderr did not take", dropped);
    if let Some(served) = app.served.get() {
        let stats = served.engine.stats_by_rank();
        register_setup(&mut registry, served);
        let help = "Requests that failed on logits that were not finite";
        registry.register(
            "octavo_not_finite_requests",
            help,
            ConstCounter::<u64>::new(stats.iter().map(|rank| rank.not_finite).sum()),
        );
        register_steps(&mut registry, &served.engine.step_stats());
        if served.capacity.host_pages > 0 {
            register_host_pool(&mut registry, &served.capacity, &stats);
        }
        let ModelMetrics { grammar_workers, stopped_grammars, .. } = &served.metrics;
        registry.register("octavo_grammar_workers", "Processes that hold a grammar", grammar_workers.clone());
        registry.register("octavo_grammars_stopped", "Grammars that cost too much", stopped_grammars.clone());

        let registry = registry.sub_registry_with_label((Cow::from("model_name"), served.name().to_owned().into()));
        RequestMetrics::register(&served.metrics.requests, registry);
        register_engine(registry, &served.capacity, &stats);
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)?;
    Ok(text)
}

fn register_setup(registry: &mut Registry, served: &Served) {
    served.metrics.plan.register(registry);
    crate::kv_events::register_metrics(&served.kv_publishers, registry);
    served.connector.register_metrics(registry);
    let cache = |dp_rank: usize| {
        vec![
            ("block_size", served.capacity.page_tokens.to_string()),
            ("num_gpu_blocks", served.capacity.pages.to_string()),
            ("enable_prefix_caching", if served.engine.settings().prefix_caching { "True" } else { "False" }.into()),
            ("engine", dp_rank.to_string()),
        ]
    };
    registry.register("vllm:cache_config_info", "The KV cache", facts((0..served.capacity.dp_ranks).map(cache)));
}

fn register_steps(registry: &mut Registry, stats: &StepStats) {
    let times = Counted::new(STEP_TIME_BUCKETS, &stats.by_time, stats.time.as_secs_f64());
    registry.register("octavo_step_seconds", "A step's time on the device", times);
    let help = "Steps that left prefill for later, so as not to hold up streams";
    registry.register("octavo_steps_cut_short", help, ConstCounter::new(stats.cut_short));
    let help = "Steps that took a chunk through only some layers, and paused it";
    registry.register("octavo_steps_paused", help, ConstCounter::new(stats.paused));
    let help = "Times that a request lost a step because its grammar's mask came too late";
    registry.register("octavo_late_masks", help, ConstCounter::new(stats.late_masks));
}

fn register_host_pool(registry: &mut Registry, capacity: &Capacity, ranks: &[Stats]) {
    let gauge = |pages: usize| ConstGauge::new(pages as i64);
    registry.register(
        "octavo_kv_host_pages",
        "The host pool's size",
        ByRank::new(ranks, |_| gauge(capacity.host_pages)),
    );
    let used = ByRank::new(ranks, |it| gauge(it.host.used_pages));
    registry.register("octavo_kv_host_pages_used", "Its pages that hold KV", used);
    let pinned = ByRank::new(ranks, |it| gauge(it.host.pinned_pages));
    registry.register("octavo_kv_host_pages_pinned", "Those that are held for a transfer between servers", pinned);
    let moving = |it: &Stats| [("load", gauge(it.host.loading_pages)), ("store", gauge(it.host.storing_pages))];
    let moving = ByRank::with_label(ranks, "direction", |it| moving(it).into_iter());
    registry.register("octavo_kv_pages_moving", "Pages on their way from or to the host pool", moving);
    let outcomes = |&Stats { host, .. }: &Stats| {
        let pages = [host.loaded_pages, host.stored_pages, host.skipped_pages, host.failed_pages];
        ["loaded", "stored", "skipped", "failed"].into_iter().zip(pages.map(ConstCounter::new))
    };
    let outcomes = ByRank::with_label(ranks, "outcome", outcomes);
    registry.register("octavo_kv_page_copies", "Copies of pages from or to the host pool", outcomes);
}

/// A metric's name, its help, and how a rank's statistics give it.
type Reading<T> = (&'static str, &'static str, fn(&Stats, &Capacity) -> T);

fn register_engine(registry: &mut Registry, capacity: &Capacity, ranks: &[Stats]) {
    let kv_usage = |stats: &Stats, capacity: &Capacity| stats.used_pages as f64 / capacity.pages as f64;
    let gauges: [Reading<f64>; _] = [
        ("num_requests_running", "Requests in the batch", |it, _| it.running as f64),
        ("num_requests_waiting", "Requests in the queue", |it, _| it.waiting as f64),
        ("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1", kv_usage),
        ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc", kv_usage),
    ];
    for (name, help, read) in gauges {
        registry.register(format!("vllm:{name}"), help, ByRank::new(ranks, |it| ConstGauge::new(read(it, capacity))));
    }
    let mut counters: Vec<Reading<u64>> = vec![
        ("prefix_cache_queries", "Tokens looked up in the prefix cache", |it, _| it.prefix_queries),
        ("prefix_cache_hits", "Tokens found there", |it, _| it.prefix_hits),
        ("gpu_prefix_cache_queries", "The older name of prefix_cache_queries", |it, _| it.prefix_queries),
        ("gpu_prefix_cache_hits", "The older name of prefix_cache_hits", |it, _| it.prefix_hits),
        ("num_preemptions", "Running requests sent back to the queue", |it, _| it.preemptions),
    ];
    if capacity.host_pages > 0 {
        counters.extend::<[Reading<u64>; _]>([
            ("external_prefix_cache_queries", "Tokens looked up on the host", |it, _| {
                it.prefix_queries - it.prefix_hits
            }),
            ("external_prefix_cache_hits", "Tokens loaded from there", |it, _| it.host.hits),
        ]);
    }
    if capacity.draft_tokens > 0 {
        counters.extend::<[Reading<u64>; _]>([
            ("spec_decode_num_drafts", "Rounds of drafting", |it, _| it.drafts),
            ("spec_decode_num_draft_tokens", "Tokens drafted", |it, _| it.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Drafts accepted", |it, _| it.accepted_by_position.iter().sum()),
        ]);
        let by_position = |it: &Stats| it.accepted_by_position.clone().into_iter().map(ConstCounter::new).enumerate();
        let accepted = ByRank::with_label(ranks, "position", by_position);
        registry.register("vllm:spec_decode_num_accepted_tokens_per_pos", "Drafts accepted, by position", accepted);
    }
    for (name, help, read) in counters {
        registry.register(format!("vllm:{name}"), help, ByRank::new(ranks, |it| ConstCounter::new(read(it, capacity))));
    }
    let edges = STEP_TOKEN_BUCKETS.map(|edge| edge as f64);
    let sizes = ByRank::new(ranks, |it| Counted::new(edges, &it.steps_by_tokens, it.step_tokens as f64));
    registry.register("vllm:iteration_tokens_total", "Tokens in a step", sizes);
}

/// A gauge whose labels are the news.
pub(crate) fn facts(rows: impl IntoIterator<Item = Labels>) -> Family<Labels, Gauge> {
    let family = Family::<_, Gauge>::default();
    for labels in rows {
        family.get_or_create(&labels).set(1);
    }
    family
}

/// A series for each data-parallel rank, which vLLM calls an `engine`.
#[derive(Debug)]
pub(crate) struct ByRank<M>(Vec<(Labels, M)>);

impl<M> ByRank<M> {
    pub(crate) fn new<T>(ranks: &[T], metric: impl Fn(&T) -> M) -> Self {
        Self(
            ranks.iter().enumerate().map(|(index, rank)| (vec![("engine", index.to_string())], metric(rank))).collect(),
        )
    }

    /// Several for each rank, which differ in one more `label`.
    pub(crate) fn with_label<T, V: ToString, I: Iterator<Item = (V, M)>>(
        ranks: &[T],
        label: &'static str,
        metrics: impl Fn(&T) -> I,
    ) -> Self {
        let of_rank = |(index, rank): (usize, _)| {
            metrics(rank)
                .map(move |(value, metric)| (vec![("engine", index.to_string()), (label, value.to_string())], metric))
        };
        Self(ranks.iter().enumerate().flat_map(of_rank).collect())
    }
}

impl<M: EncodeMetric + TypedMetric> EncodeMetric for ByRank<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.0.iter().try_for_each(|(labels, metric)| metric.encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }
}

/// A histogram that the engine has counted.
#[derive(Debug)]
struct Counted {
    /// Each upper edge, and the count between it and the edge before.
    buckets: Vec<(f64, u64)>,
    sum: f64,
}

impl Counted {
    fn new(edges: impl IntoIterator<Item = f64>, counts: &[u64], sum: f64) -> Self {
        Self { buckets: edges.into_iter().chain([f64::INFINITY]).zip(counts.iter().copied()).collect(), sum }
    }
}

impl EncodeMetric for Counted {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let count = self.buckets.iter().map(|(_, count)| count).sum();
        encoder.encode_histogram::<NoLabelSet>(self.sum, count, &self.buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        Self::TYPE
    }
}

impl TypedMetric for Counted {
    const TYPE: MetricType = MetricType::Histogram;
}

/// Logs one line for each interval in which there was work.
pub(crate) async fn log_status(served: Weak<Served>, interval: Duration) {
    let mut before = [0; 3];
    loop {
        let began = Instant::now();
        tokio::time::sleep(interval).await;
        let Some(served) = served.upgrade() else { return };
        let stats = served.engine.stats();
        let by_rank = served.metrics.requests.iter().map(RequestMetrics::token_totals);
        let totals: [u64; 3] = std::array::from_fn(|index| by_rank.clone().map(|totals| totals[index]).sum());
        if totals != before || stats.running + stats.waiting > 0 {
            let [prompt, cached, output] = [0, 1, 2].map(|index| (totals[index] - before[index]) as f64);
            let seconds = began.elapsed().as_secs_f64();
            tracing::info!(
                "{} running, {} waiting; {:.0} prompt tokens/s ({:.0}% cached), {:.0} output tokens/s; \
                 KV cache {:.0}% full",
                stats.running,
                stats.waiting,
                prompt / seconds,
                100.0 * cached / prompt.max(1.0),
                output / seconds,
                100.0 * stats.used_pages as f64 / served.capacity.total_pages() as f64,
            );
        }
        before = totals;
    }
}
