//! A KV cache laid out for offloading: neighbouring layers of one size share an allocation, so that one strided copy
//! moves a page of them all.

use octavo_ops::KvCacheId;

use super::LoweredModel;
use crate::driver::{Memory, Ptr};
use crate::error::Result;
use crate::ops::batch::{KvCache, PAGE_TOKENS};

/// Layers whose caches follow each other in one allocation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerRun {
    pub(crate) start: Ptr,
    pub(crate) layers: usize,
    /// In each layer.
    pub(crate) page_bytes: usize,
}

impl LoweredModel {
    /// In place of [`Self::allocate_cache`].
    pub(crate) fn allocate_cache_in_runs(&mut self, memory: &mut Memory, pages: usize) -> Result<()> {
        for run in self.token_bytes().chunk_by(PartialEq::eq) {
            let layer_bytes = pages * PAGE_TOKENS * run[0];
            let start = memory.zeroed(run.len() * layer_bytes)?;
            for layer in 0..run.len() {
                let scales = self.weights.kv_scales(KvCacheId(self.kv_caches.len()));
                self.kv_caches.push(KvCache { start: start.add_bytes(layer * layer_bytes), pages, scales });
            }
        }
        Ok(())
    }

    /// The runs that [`Self::allocate_cache_in_runs`] made.
    pub(crate) fn layer_runs(&self) -> Vec<LayerRun> {
        let layers = Vec::from_iter(self.token_bytes().into_iter().zip(&self.kv_caches));
        let runs = layers.chunk_by(|(left, _), (right, _)| left == right);
        runs.map(|run| LayerRun { start: run[0].1.start, layers: run.len(), page_bytes: run[0].0 * PAGE_TOKENS })
            .collect()
    }
}
