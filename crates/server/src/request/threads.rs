//! The few threads on which a lane's bodies are prepared.
//!
//! malloc keeps what a thread frees for that thread. On tokio's many blocking threads, bodies that came one at a time
//! would leave behind many times the memory of one.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::{Semaphore, oneshot};

use crate::error::{ApiError, Result};

pub(super) struct LaneThreads {
    count: usize,
    /// After a body, a thread keeps its turn for half as long again. The body's own request does not wait for that.
    rests: bool,
    /// Work waits here and not in the pool, so that it is dropped if its client leaves.
    turns: Arc<Semaphore>,
    pool: OnceLock<ThreadPool>,
}

impl LaneThreads {
    pub(super) fn new(count: usize, rests: bool) -> Self {
        Self { count, rests, turns: Arc::new(Semaphore::new(count)), pool: OnceLock::new() }
    }

    pub(super) async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let turn = self.turns.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let (sender, result) = oneshot::channel();
        let rests = self.rests;
        self.pool()?.spawn(move || {
            let began = Instant::now();
            drop(sender.send(work()));
            if rests {
                std::thread::sleep(began.elapsed() / 2);
            }
            drop(turn);
        });
        result.await.map_err(|_| ApiError::internal("preparing the request panicked"))?
    }

    fn pool(&self) -> Result<&ThreadPool> {
        if let Some(pool) = self.pool.get() {
            return Ok(pool);
        }
        // With no handler, a panic would end the process.
        let builder = ThreadPoolBuilder::new().num_threads(self.count).panic_handler(drop);
        let pool = builder.thread_name(|_| "prepare".into()).build().map_err(ApiError::internal)?;
        Ok(self.pool.get_or_init(|| pool))
    }
}
