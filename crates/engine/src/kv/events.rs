//! KV events: what enters and leaves the prefix cache, for routers. Whoever holds the queue publishes them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use octavo_protocol::TokenId;
use tokio::sync::Notify;

/// What events call a page: the end of its hash.
pub type PageName = u64;

/// Where a page is cached. It may be in both places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tier {
    Device,
    Host,
}

#[derive(Clone, Debug, PartialEq)]
pub enum KvEvent {
    /// Pages that follow each other and their `parent`. With no parent, they begin a prompt.
    Stored {
        tier: Tier,
        pages: Vec<PageName>,
        parent: Option<PageName>,
        tokens: Vec<TokenId>,
    },
    Removed {
        tier: Tier,
        pages: Vec<PageName>,
    },
    /// No page that was stored before counts any longer.
    Cleared,
}

/// One scheduler's events, a batch for each step, on their way to one reader. The scheduler never waits for room.
#[derive(Clone, Debug)]
pub struct KvEventQueue(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    max_batches: usize,
    backlog: Mutex<Backlog>,
    filled: Notify,
}

#[derive(Debug, Default)]
struct Backlog {
    batches: VecDeque<Vec<KvEvent>>,
    dropped_events: u64,
}

impl KvEventQueue {
    pub fn new(max_batches: usize) -> Self {
        Self(Arc::new(Shared { max_batches, backlog: Mutex::default(), filled: Notify::new() }))
    }

    /// Waits for the oldest batch. Cancel safe.
    pub async fn next(&self) -> Vec<KvEvent> {
        loop {
            if let Some(batch) = self.pop() {
                return batch;
            }
            self.0.filled.notified().await;
        }
    }

    /// Events that overflows have discarded.
    pub fn dropped_events(&self) -> u64 {
        self.backlog().dropped_events
    }

    pub(crate) fn pop(&self) -> Option<Vec<KvEvent>> {
        self.backlog().batches.pop_front()
    }

    /// Returns false if the queue was full. A lost removal would mislead the reader for ever, so this batch and all
    /// that wait then give way to one [`KvEvent::Cleared`].
    pub(super) fn push(&self, batch: Vec<KvEvent>) -> bool {
        let mut backlog = self.backlog();
        backlog.batches.push_back(batch);
        let fits = backlog.batches.len() <= self.0.max_batches;
        if !fits {
            let lost = std::mem::replace(&mut backlog.batches, [vec![KvEvent::Cleared]].into());
            backlog.dropped_events += lost.iter().map(|batch| batch.len() as u64).sum::<u64>();
        }
        self.0.filled.notify_one();
        fits
    }

    fn backlog(&self) -> MutexGuard<'_, Backlog> {
        self.0.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
