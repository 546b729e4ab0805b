//! Which layers' KV shares memory, so that one pool of equal pages serves layers of different reach.
//!
//! A layer with a sliding window borrows the memory of a full layer of its size, and finds its own pages in it by a
//! second block table. A page then holds either the full layers' KV or the borrowers'. A layer that finds no lender keeps
//! every token, as a full one does.

use std::collections::HashMap;

use crate::{KvCacheId, Op, Program};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KvSpec {
    /// The widest window of any layer that borrows, or whose [pages are packed](crate::PackedPages).
    pub window: Option<usize>,
    lenders: HashMap<KvCacheId, KvCacheId>,
}

impl KvSpec {
    pub fn of(program: &Program) -> Self {
        let layers = program.all_ops().filter_map(|op| if let Op::Gqa(op) = op { Some(op) } else { None });
        let (windowed, mut full): (Vec<_>, Vec<_>) = layers.partition(|op| op.window.is_some());
        let mut spec = Self::default();
        for op in windowed {
            if let Some(index) = full.iter().position(|it| (it.kv_heads, it.head_dim) == (op.kv_heads, op.head_dim)) {
                spec.lenders.insert(op.cache, full.remove(index).cache);
                spec.window = spec.window.max(op.window);
            }
        }
        let packed =
            program.all_ops().filter_map(|op| if let Op::CompressedMqa(op) = op { Some(op.reach()) } else { None });
        Self { window: spec.window.max(packed.max()), ..spec }
    }

    /// The cache whose memory holds this one's pages.
    pub fn owner(&self, cache: KvCacheId) -> KvCacheId {
        self.lenders.get(&cache).copied().unwrap_or(cache)
    }

    /// Whether a layer uses the window's block table, and has no memory of its own.
    pub fn borrows(&self, cache: KvCacheId) -> bool {
        self.lenders.contains_key(&cache)
    }
}
