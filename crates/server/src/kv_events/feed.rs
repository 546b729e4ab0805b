//! Hands each batch to every subscriber that has room for it, and keeps the latest for replay.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use prometheus_client::metrics::counter::Counter;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::KvEventSettings;
use super::wire::Batch;

pub(super) struct Feed {
    pub topic: Vec<u8>,
    pub published_events: Counter,
    /// Counts an event once for each subscriber that had no room for it.
    pub dropped_events: Counter,
    hwm: usize,
    kept_batches: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    subscribers: Vec<Sender<Arc<Batch>>>,
    kept: VecDeque<Arc<Batch>>,
}

impl Feed {
    pub(super) fn new(settings: &KvEventSettings) -> Self {
        Self {
            topic: settings.topic.clone().into(),
            published_events: Counter::default(),
            dropped_events: Counter::default(),
            hwm: settings.hwm,
            kept_batches: if settings.replay_endpoint.is_some() { settings.buffer_steps } else { 0 },
            state: Mutex::default(),
        }
    }

    /// A subscriber that misses a batch sees a gap in the numbers, and can ask for a replay.
    pub(super) fn publish(&self, batch: Batch) {
        let batch = Arc::new(batch);
        let mut state = self.state();
        for subscriber in &state.subscribers {
            if let Err(TrySendError::Full(_)) = subscriber.try_send(batch.clone()) {
                self.dropped_events.inc_by(batch.events);
            }
        }
        self.published_events.inc_by(batch.events);
        state.kept.push_back(batch);
        if state.kept.len() > self.kept_batches {
            state.kept.pop_front();
        }
    }

    pub(super) fn subscribe(&self) -> Receiver<Arc<Batch>> {
        let (sender, batches) = mpsc::channel(self.hwm);
        let mut state = self.state();
        state.subscribers.retain(|subscriber| !subscriber.is_closed());
        state.subscribers.push(sender);
        batches
    }

    pub(super) fn subscribers(&self) -> usize {
        self.state().subscribers.iter().filter(|subscriber| !subscriber.is_closed()).count()
    }

    /// The batches that are still kept, from number `first` on.
    pub(super) fn since(&self, first: u64) -> Vec<Arc<Batch>> {
        let kept = &self.state().kept;
        kept.range(kept.partition_point(|batch| batch.number < first)..).cloned().collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
