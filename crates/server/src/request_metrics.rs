//! The metrics of requests, and the [`Timeline`] that records each one's.

use std::sync::Arc;
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::metrics::ByRank;
use crate::state::Served;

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

#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Stop,
    Length,
    Abort,
    Error,
}

/// The label of each [`Ending`].
const ENDINGS: [&str; 4] = ["stop", "length", "abort", "error"];

/// A metric's name, its help, and where a rank keeps it.
type Described<M> = (&'static str, &'static str, fn(&RequestMetrics) -> &M);

/// Those of one data-parallel rank.
pub(crate) struct RequestMetrics {
    prompt_tokens: Counter,
    cached_tokens: Counter,
    generated_tokens: Counter,
    finished: [Counter; ENDINGS.len()],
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
}

impl RequestMetrics {
    pub(crate) fn new(context_tokens: usize) -> Self {
        let one_two_five = |limit: usize| {
            let edges = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
            Histogram::new(edges.take_while(move |&edge| edge <= limit as f64))
        };
        Self {
            prompt_tokens: Counter::default(),
            cached_tokens: Counter::default(),
            generated_tokens: Counter::default(),
            finished: Default::default(),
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
        }
    }

    /// Prompt tokens, those of them that were cached, and generated tokens.
    pub(crate) fn token_totals(&self) -> [u64; 3] {
        [&self.prompt_tokens, &self.cached_tokens, &self.generated_tokens].map(Counter::get)
    }

    pub(crate) fn register(ranks: &[Self], registry: &mut Registry) {
        let counters: [Described<Counter>; _] = [
            ("prompt_tokens", "Prompt tokens of started requests", |it| &it.prompt_tokens),
            ("prompt_tokens_cached", "Of those, found in the prefix cache", |it| &it.cached_tokens),
            ("generation_tokens", "Tokens generated", |it| &it.generated_tokens),
        ];
        for (name, help, counter) in counters {
            registry.register(format!("vllm:{name}"), help, ByRank::new(ranks, |rank| counter(rank).clone()));
        }
        let finished =
            ByRank::with_label(ranks, "finished_reason", |rank| ENDINGS.into_iter().zip(rank.finished.clone()));
        registry.register("vllm:request_success", "Requests that have ended", finished);
        let histograms: [Described<Histogram>; _] = [
            ("time_to_first_token_seconds", "From arrival to the first token", |it| &it.first_token),
            ("inter_token_latency_seconds", "Between two tokens", |it| &it.token_gap),
            ("time_per_output_token_seconds", "The older name of inter_token_latency_seconds", |it| &it.token_gap),
            ("request_time_per_output_token_seconds", "A request's mean time between tokens", |it| &it.time_per_token),
            ("e2e_request_latency_seconds", "From arrival to the last token", |it| &it.total_time),
            ("request_queue_time_seconds", "Waiting to start", |it| &it.queue_time),
            ("request_inference_time_seconds", "From the start to the last token", |it| &it.inference_time),
            ("request_prefill_time_seconds", "From the start to the first token", |it| &it.prefill_time),
            ("request_decode_time_seconds", "From the first token to the last", |it| &it.decode_time),
            ("request_prompt_tokens", "A request's prompt tokens", |it| &it.prompt_length),
            ("request_generation_tokens", "A request's generated tokens", |it| &it.output_length),
            ("request_max_num_generation_tokens", "The same as request_generation_tokens", |it| &it.output_length),
            ("request_params_max_tokens", "A request's max_tokens", |it| &it.max_tokens),
            ("request_params_n", "A request's n", |it| &it.n),
        ];
        for (name, help, histogram) in histograms {
            registry.register(format!("vllm:{name}"), help, ByRank::new(ranks, |rank| histogram(rank).clone()));
        }
    }
}

/// Records one sequence's life. Dropped before its end, it counts as aborted.
pub(crate) struct Timeline {
    served: Arc<Served>,
    dp_rank: usize,
    arrived: Instant,
    queued: Instant,
    started: Instant,
    first_token: Instant,
    last_token: Instant,
    prompt_tokens: usize,
    tokens: usize,
    ending: Ending,
}

impl Timeline {
    pub(crate) fn new(
        served: Arc<Served>,
        dp_rank: usize,
        arrived: Instant,
        prompt_tokens: usize,
        max_tokens: usize,
    ) -> Self {
        served.metrics.requests[dp_rank].max_tokens.observe(max_tokens as f64);
        let now = Instant::now();
        let [queued, started, first_token, last_token] = [now; 4];
        Self {
            served,
            dp_rank,
            arrived,
            queued,
            started,
            first_token,
            last_token,
            prompt_tokens,
            tokens: 0,
            ending: Ending::Abort,
        }
    }

    pub(crate) fn tokens(&self) -> usize {
        self.tokens
    }

    pub(crate) fn start(&mut self, cached_tokens: usize) {
        self.started = Instant::now();
        let metrics = &self.served.metrics.requests[self.dp_rank];
        metrics.queue_time.observe((self.started - self.queued).as_secs_f64());
        metrics.prompt_tokens.inc_by(self.prompt_tokens as u64);
        metrics.cached_tokens.inc_by(cached_tokens as u64);
    }

    pub(crate) fn token(&mut self) {
        let now = Instant::now();
        let metrics = &self.served.metrics.requests[self.dp_rank];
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

    pub(crate) fn end(&mut self, ending: Ending) {
        self.ending = ending;
        let metrics = &self.served.metrics.requests[self.dp_rank];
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
        self.served.metrics.requests[self.dp_rank].finished[self.ending as usize].inc();
    }
}
