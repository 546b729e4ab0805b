//! What each role counts.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// Things of one kind that are under way, and how those that are over have ended.
pub(crate) struct Tally {
    open: Gauge,
    ended: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Tally {
    fn new(outcomes: &[&'static str]) -> Self {
        let tally = Self { open: Gauge::default(), ended: Family::default() };
        // A rate needs the zero before the first event.
        outcomes.iter().for_each(|outcome| drop(tally.ended.get_or_create(&[("outcome", outcome)])));
        tally
    }

    pub(crate) fn open(&self) -> usize {
        self.open.get() as usize
    }

    pub(crate) fn begin(&self, outcome: &'static str) -> Counted {
        self.open.inc();
        Counted { tally: Self { open: self.open.clone(), ended: self.ended.clone() }, outcome }
    }
}

/// One of those things. It counts under its latest `outcome` when it is dropped.
pub(crate) struct Counted {
    tally: Tally,
    pub(crate) outcome: &'static str,
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.tally.ended.get_or_create(&[("outcome", self.outcome)]).inc();
        self.tally.open.dec();
    }
}

pub(crate) struct ProducerMetrics {
    pub(crate) leases: Tally,
}

impl ProducerMetrics {
    pub(crate) fn new() -> Self {
        Self { leases: Tally::new(&["read", "released", "expired"]) }
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
        registry.register(
            "octavo_kv_leases",
            "Requests whose pages wait for a decode server",
            self.leases.open.clone(),
        );
        registry.register("octavo_kv_leases_ended", "Leases, by how they ended", self.leases.ended.clone());
    }
}

pub(crate) struct ConsumerMetrics {
    pub(crate) pulls: Tally,
    pub(crate) bytes: Counter,
    pub(crate) seconds: Histogram,
}

impl ConsumerMetrics {
    pub(crate) fn new() -> Self {
        Self {
            pulls: Tally::new(&["done", "cancelled", "unsigned", "mismatched", "expired", "late", "failed"]),
            bytes: Counter::default(),
            seconds: Histogram::new(exponential_buckets(0.001, 2.0, 16)),
        }
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
        registry.register("octavo_kv_pulls", "Requests that wait for a prefill server's KV", self.pulls.open.clone());
        registry.register("octavo_kv_pulls_ended", "Those waits, by how they ended", self.pulls.ended.clone());
        registry.register("octavo_kv_pull_seconds", "Their lengths", self.seconds.clone());
        registry.register("octavo_kv_pulled_bytes", "KV that has been read and confirmed", self.bytes.clone());
    }
}
