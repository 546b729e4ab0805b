//! A deadline for ranks that are loading, since one that is stuck would keep the others waiting. It counts the time
//! since the last progress, however long the whole load takes.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Error, anyhow};
use octavo_ops::{KvCacheId, KvScales, MatrixId, VectorId, WeightError, WeightSource};

/// When loading last made progress, or `None` while nothing is watched.
#[derive(Default)]
pub(super) struct Progress(Mutex<Option<Instant>>);

impl Progress {
    pub(super) fn start_watching(&self) {
        *self.last() = Some(Instant::now());
    }

    pub(super) fn stop_watching(&self) {
        *self.last() = None;
    }

    pub(super) fn tick(&self) {
        self.last().iter_mut().for_each(|last| *last = Instant::now());
    }

    pub(super) async fn stalled(&self, timeout: Duration) -> Error {
        while self.last().is_none_or(|last| last.elapsed() < timeout) {
            tokio::time::sleep(timeout / 8).await;
        }
        anyhow!(
            "loading has made no progress for {timeout:?}; check the model's disk and, with NCCL_DEBUG=INFO, the network \
             between nodes, or raise --distributed-timeout-seconds"
        )
    }

    fn last(&self) -> MutexGuard<'_, Option<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Weights whose reading counts as progress.
pub(super) struct Watched<Source>(pub(super) Source, pub(super) Arc<Progress>);

impl<Source: WeightSource> WeightSource for Watched<Source> {
    fn read_rows(&self, matrix: MatrixId, rows: Range<usize>, into: &mut [u8]) -> Result<(), WeightError> {
        self.0.read_rows(matrix, rows, into).inspect(|()| self.1.tick())
    }

    fn scales(&self, matrix: MatrixId) -> Result<Vec<f32>, WeightError> {
        self.0.scales(matrix)
    }

    fn bias(&self, matrix: MatrixId) -> Result<Vec<f32>, WeightError> {
        self.0.bias(matrix)
    }

    fn vector(&self, vector: VectorId) -> Result<Vec<f32>, WeightError> {
        self.0.vector(vector)
    }

    fn kv_scales(&self, cache: KvCacheId) -> Result<Option<KvScales>, WeightError> {
        self.0.kv_scales(cache)
    }
}
