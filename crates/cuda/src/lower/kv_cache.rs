//! The KV cache's memory. For offloading, layers of one size share an allocation, so that one strided copy
//! moves a page of them all.

use std::collections::HashMap;

use octavo_ops::KvCacheId;

use super::LoweredModel;
use crate::driver::{Memory, Ptr};
use crate::error::Result;
use crate::ops::attention::{AttentionConfig, INDEX_TOKEN_BYTES};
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
    /// The bytes that one token takes in each layer's KV cache.
    pub(crate) fn token_bytes(&self) -> Vec<usize> {
        let mut bytes = vec![0; self.program.kv_caches.len()];
        self.program.indexers().for_each(|indexer| bytes[indexer.cache.0] = INDEX_TOKEN_BYTES);
        for (cache, of_token) in self.program.all_ops().filter_map(|op| AttentionConfig::token_bytes(&self.plan, op)) {
            bytes[cache.0] = of_token;
        }
        bytes
    }

    /// The bytes that one page takes in all layers together.
    pub(crate) fn page_bytes(&self) -> usize {
        self.owners().iter().map(|(_, page_bytes)| page_bytes).sum()
    }

    pub(crate) fn allocate_cache(&mut self, memory: &mut Memory, pages: usize) -> Result<()> {
        self.allocate(memory, pages, false)
    }

    pub(crate) fn allocate_cache_in_runs(&mut self, memory: &mut Memory, pages: usize) -> Result<()> {
        self.allocate(memory, pages, true)
    }

    /// The runs that [`Self::allocate_cache_in_runs`] made.
    pub(crate) fn layer_runs(&self) -> Vec<LayerRun> {
        let of_run = |run: &[(KvCacheId, usize)]| {
            let (first, page_bytes) = run[0];
            LayerRun { start: self.kv_caches[first.0].start, layers: run.len(), page_bytes }
        };
        self.owners().chunk_by(|(_, left), (_, right)| left == right).map(of_run).collect()
    }

    /// The start of each layer that has memory of its own, and the bytes of its page.
    pub(crate) fn layer_pages(&self) -> Vec<(Ptr, usize)> {
        self.owners().into_iter().map(|(cache, page_bytes)| (self.kv_caches[cache.0].start, page_bytes)).collect()
    }

    /// The layers that have memory of their own, each with the bytes of its page. Those of one size are together.
    fn owners(&self) -> Vec<(KvCacheId, usize)> {
        if let Some(packed) = &self.packed_pages {
            return vec![(KvCacheId(0), packed.page_values * size_of::<u16>())];
        }
        let layers = (0..).map(KvCacheId).zip(self.token_bytes().into_iter().map(|bytes| bytes * PAGE_TOKENS));
        let mut owners = Vec::from_iter(layers.filter(|&(cache, _)| !self.kv_spec.borrows(cache)));
        owners.sort_by_key(|&(_, page_bytes)| page_bytes);
        owners
    }

    fn allocate(&mut self, memory: &mut Memory, pages: usize, in_runs: bool) -> Result<()> {
        let mut starts = HashMap::new();
        for run in self.owners().chunk_by(|(_, left), (_, right)| in_runs && left == right) {
            let layer_bytes = pages * run[0].1;
            let start = memory.zeroed(run.len() * layer_bytes)?;
            starts
                .extend(run.iter().zip(0..).map(|(&(cache, _), layer)| (cache, start.add_bytes(layer * layer_bytes))));
        }
        let owner = |cache| if self.packed_pages.is_some() { KvCacheId(0) } else { self.kv_spec.owner(cache) };
        let of_layer = |cache| KvCache { start: starts[&owner(cache)], pages, scales: self.weights.kv_scales(cache) };
        self.kv_caches = (0..self.program.kv_caches.len()).map(KvCacheId).map(of_layer).collect();
        Ok(())
    }
}
