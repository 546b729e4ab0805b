//! Metrics under vLLM's names and with its bucket edges, so that its dashboards and routers work unchanged.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use octavo_engine::{STEP_TIME_BUCKETS, STEP_TOKEN_BUCKETS, Stats};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::PlanMetrics;
use crate::state::{App, Served};

type Labels = Vec<(&'static str, String)>;

const FIRST_TOKEN_EDGES: [f64; 22] = [
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0,
    160.0, 640.0, 2560.0,
];
const TOKEN_EDGES: [f64; 19] =
    [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0];
const REQUEST_EDGES: [f64; 21] = [
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0, 480.0, 960.0,
    1920.0, 7680.0,
];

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
    prompt_tokens: Counter,
    cached_tokens: Counter,
    generated_tokens: Counter,
    finished: Family<[(&'static str, &'static str); 1], Counter>,
    first_token: Histogram,
    token_gap: Histogram,
    time_per_token: Histogram,
    total_time: Histogram,
    queue_time: Histogram,
    inference_time: Histogram,
    prefill_time: Histogram,
    decode_time: Histogram,
    prompt_length: Histogram,
    output_length: Histogram,
    max_tokens: Histogram,
    pub n: Histogram,
    pub grammar_workers: Gauge,
    stopped_grammars: Family<[(&'static str, &'static str); 1], Counter>,
    plan: PlanMetrics,
}

impl ModelMetrics {
    pub(crate) fn new(context_tokens: usize, plan: PlanMetrics) -> Self {
        let one_two_five = |limit: usize| {
            let edges = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
            Histogram::new(edges.take_while(move |&edge| edge <= limit as f64))
        };
        let metrics = Self {
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            generated_tokens: Counter::default(),
            finished: Family::default(),
            first_token: Histogram::new(FIRST_TOKEN_EDGES),
            token_gap: Histogram::new(TOKEN_EDGES),
            time_per_token: Histogram::new(TOKEN_EDGES),
            total_time: Histogram::new(REQUEST_EDGES),
            queue_time: Histogram::new(REQUEST_EDGES),
            inference_time: Histogram::new(REQUEST_EDGES),
            prefill_time: Histogram::new(REQUEST_EDGES),
            decode_time: Histogram::new(REQUEST_EDGES),
            prompt_length: one_two_five(context_tokens),
            output_length: one_two_five(context_tokens),
            max_tokens: one_two_five(context_tokens),
            n: one_two_five(20),
            grammar_workers: Gauge::default(),
            stopped_grammars: Family::default(),
            plan,
        };
        // A rate needs the zero before the first event.
        for reason in ["stop", "length", "abort", "error"] {
            drop(metrics.finished.get_or_create(&[("finished_reason", reason)]));
        }
        for cause in ["time", "memory", "crash"] {
            drop(metrics.stopped_grammars.get_or_create(&[("cause", cause)]));
        }
        metrics
    }

    pub(crate) fn count_stopped_grammar(&self, cause: &'static str) {
        self.stopped_grammars.get_or_create(&[("cause", cause)]).inc();
    }

    fn register(&self, registry: &mut Registry) {
        registry.register("vllm:prompt_tokens", "Prompt tokens of started requests", self.prompt_tokens.clone());
        registry.register(
            "vllm:prompt_tokens_cached",
            "Of those, found in the prefix cache",
            self.cached_tokens.clone(),
        );
        registry.register("vllm:generation_tokens", "Tokens generated", self.generated_tokens.clone());
        registry.register("vllm:request_success", "Requests that have ended", self.finished.clone());
        for (name, help, histogram) in [
            ("time_to_first_token_seconds", "From arrival to the first token", &self.first_token),
            ("inter_token_latency_seconds", "Between two tokens", &self.token_gap),
            ("time_per_output_token_seconds", "The older name of inter_token_latency_seconds", &self.token_gap),
            ("request_time_per_output_token_seconds", "A request's mean time between tokens", &self.time_per_token),
            ("e2e_request_latency_seconds", "From arrival to the last token", &self.total_time),
            ("request_queue_time_seconds", "Waiting to start", &self.queue_time),
            ("request_inference_time_seconds", "From the start to the last token", &self.inference_time),
            ("request_prefill_time_seconds", "From the start to the first token", &self.prefill_time),
            ("request_decode_time_seconds", "From the first token to the last", &self.decode_time),
            ("request_prompt_tokens", "A request's prompt tokens", &self.prompt_length),
            ("request_generation_tokens", "A request's generated tokens", &self.output_length),
            ("request_max_num_generation_tokens", "The same as request_generation_tokens", &self.output_length),
            ("request_params_max_tokens", "A request's max_tokens", &self.max_tokens),
            ("request_params_n", "A request's n", &self.n),
        ] {
            registry.register(format!("vllm:{name}"), help, histogram.clone());
        }
    }
}

/// Records one sequence's life. Dropped before its end, it counts as aborted.
pub(crate) struct Timeline {
    served: Arc<Served>,
    arrived: Instant,
    queued: Instant,
    started: Instant,
    first_token: Instant,
    last_token: Instant,
    prompt_tokens: usize,
    tokens: usize,
    reason: &'static str,
}

impl Timeline {
    pub(crate) fn new(served: Arc<Served>, arrived: Instant, prompt_tokens: usize, max_tokens: usize) -> Self {
        served.metrics.max_tokens.observe(max_tokens as f64);
        let now = Instant::now();
        let [queued, started, first_token, last_token] = [now; 4];
        Self { served, arrived, queued, started, first_token, last_token, prompt_tokens, tokens: 0, reason: "abort" }
    }

    pub(crate) fn tokens(&self) -> usize {
        self.tokens
    }

    pub(crate) fn start(&mut self, cached_tokens: usize) {
        self.started = Instant::now();
        let metrics = &self.served.metrics;
        metrics.queue_time.observe((self.started - self.queued).as_secs_f64());
        metrics.prompt_tokens.inc_by(self.prompt_tokens as u64);
        metrics.cached_tokens.inc_by(cached_tokens as u64);
    }

    pub(crate) fn token(&mut self) {
        let now = Instant::now();
        let metrics = &self.served.metrics;
        if self.tokens == 0 {
            self.first_token = now;
            metrics.first_token.observe((now - self.arrived).as_secs_f64());
            metrics.prefill_time.observe((now - self.started).as_secs_f64());
        } else {
            metrics.token_gap.observe((now - self.last_token).as_secs_f64());
        }
        metrics.generated_tokens.inc();
        self.last_token = now;
        self.tokens += 1;
    }

    pub(crate) fn end(&mut self, reason: &'static str) {
        self.reason = reason;
        let metrics = &self.served.metrics;
        let decode_time = (self.last_token - self.first_token).as_secs_f64();
        metrics.total_time.observe(self.arrived.elapsed().as_secs_f64());
        metrics.inference_time.observe(self.started.elapsed().as_secs_f64());
        metrics.decode_time.observe(decode_time);
        if self.tokens > 1 {
            metrics.time_per_token.observe(decode_time / (self.tokens - 1) as f64);
        }
        metrics.prompt_length.observe(self.prompt_tokens as f64);
        metrics.output_length.observe(self.tokens as f64);
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        self.served.metrics.finished.get_or_create(&[("finished_reason", self.reason)]).inc();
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
        let stats = served.engine.stats();
        register_setup(&mut registry, served);
        let help = "Requests that failed on logits that were not finite";
        registry.register("octavo_not_finite_requests", help, ConstCounter::new(stats.not_finite));
        register_steps(&mut registry, &stats);
        let ModelMetrics { grammar_workers, stopped_grammars, .. } = &served.metrics;
        registry.register("octavo_grammar_workers", "Processes that hold a grammar", grammar_workers.clone());
        registry.register("octavo_grammars_stopped", "Grammars that cost too much", stopped_grammars.clone());

        let labels = [("model_name", served.name().to_owned()), ("engine", "0".to_owned())];
        let labels = labels.into_iter().map(|(name, value)| (Cow::from(name), Cow::from(value)));
        let registry = registry.sub_registry_with_labels(labels);
        served.metrics.register(registry);
        register_engine(registry, served, stats);
    }
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)?;
    Ok(text)
}

fn register_setup(registry: &mut Registry, served: &Served) {
    served.metrics.plan.register(registry);
    let cache = vec![
        ("block_size", served.capacity.page_tokens.to_string()),
        ("num_gpu_blocks", served.capacity.pages.to_string()),
        ("enable_prefix_caching", if served.engine.settings().prefix_caching { "True" } else { "False" }.into()),
        ("engine", "0".into()),
    ];
    registry.register("vllm:cache_config_info", "The KV cache", facts([cache]));
}

fn register_steps(registry: &mut Registry, stats: &Stats) {
    let times = Counted::new(STEP_TIME_BUCKETS, &stats.steps_by_time, stats.step_time.as_secs_f64());
    registry.register("octavo_step_seconds", "A step's time on the device", times);
    let help = "Steps that left prefill for later, so as not to hold up streams";
    registry.register("octavo_steps_cut_short", help, ConstCounter::new(stats.steps_cut_short));
    let help = "Times that a request lost a step because its grammar's mask came too late";
    registry.register("octavo_late_masks", help, ConstCounter::new(stats.late_masks));
}

fn register_engine(registry: &mut Registry, served: &Served, stats: Stats) {
    for (name, help, value) in [
        ("num_requests_running", "Requests in the batch", stats.running as f64),
        ("num_requests_waiting", "Requests in the queue", stats.waiting as f64),
        ("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1", kv_usage(served, &stats)),
        ("gpu_cache_usage_perc", "The older name of kv_cache_usage_perc", kv_usage(served, &stats)),
    ] {
        registry.register(format!("vllm:{name}"), help, ConstGauge::new(value));
    }
    let mut counters = vec![
        ("prefix_cache_queries", "Tokens looked up in the prefix cache", stats.prefix_queries),
        ("prefix_cache_hits", "Tokens found there", stats.prefix_hits),
        ("gpu_prefix_cache_queries", "The older name of prefix_cache_queries", stats.prefix_queries),
        ("gpu_prefix_cache_hits", "The older name of prefix_cache_hits", stats.prefix_hits),
        ("num_preemptions", "Running requests sent back to the queue", stats.preemptions),
    ];
    if served.capacity.draft_tokens > 0 {
        counters.extend([
            ("spec_decode_num_drafts", "Rounds of drafting", stats.drafts),
            ("spec_decode_num_draft_tokens", "Tokens drafted", stats.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Drafts accepted", stats.accepted_by_position.iter().sum()),
        ]);
        let accepted = Family::<_, Counter>::default();
        for (position, &count) in stats.accepted_by_position.iter().enumerate() {
            accepted.get_or_create(&[("position", position)]).inc_by(count);
        }
        registry.register("vllm:spec_decode_num_accepted_tokens_per_pos", "Drafts accepted, by position", accepted);
    }
    for (name, help, value) in counters {
        registry.register(format!("vllm:{name}"), help, ConstCounter::new(value));
    }
    let sizes =
        Counted::new(STEP_TOKEN_BUCKETS.map(|edge| edge as f64), &stats.steps_by_tokens, stats.step_tokens as f64);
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

fn kv_usage(served: &Served, stats: &Stats) -> f64 {
    stats.used_pages as f64 / served.capacity.pages as f64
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
        Self { buckets: edges.into_iter().chain([f64::MAX]).zip(counts.iter().copied()).collect(), sum }
    }
}

impl EncodeMetric for Counted {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let count = self.buckets.iter().map(|(_, count)| count).sum();
        encoder.encode_histogram::<NoLabelSet>(self.sum, count, &self.buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

/// Logs one line for each interval in which there was work.
pub(crate) async fn log_status(served: Weak<Served>, interval: Duration) {
    let mut before = [0; 3];
    loop {
        let began = Instant::now();
        tokio::time::sleep(interval).await;
        let Some(served) = served.upgrade() else { return };
        let stats = served.engine.stats();
        let metrics = &served.metrics;
        let totals = [&metrics.prompt_tokens, &metrics.cached_tokens, &metrics.generated_tokens].map(Counter::get);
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
                100.0 * kv_usage(&served, &stats),
            );
        }
        before = totals;
    }
}
