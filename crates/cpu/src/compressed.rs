//! DeepSeek-V4's attention, on the reference's functions, over packed pages.

use std::sync::{Arc, PoisonError, RwLock};

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{Device, Result, Tensor};
use half::bf16;
use octavo_ops::reference::{self, Rotation};
use octavo_ops::{Columns, CompressedMqa, Compressor, KvCacheId, PackedPages, Rope, VectorId};
use rayon::prelude::*;

use crate::kernels::attention::PAGE_TOKENS;
use crate::kv_cache::LayerPages;
use crate::memory::Mapped;

/// A row of the batch.
#[derive(Clone, Copy)]
pub(crate) struct Token<'a> {
    pub(crate) position: usize,
    /// Its sequence's main block table, and the window's.
    pub(crate) tables: [&'a [u32]; 2],
}

pub(crate) struct PackedKvCache {
    layout: PackedPages,
    float32: bool,
    pub(crate) pages: LayerPages,
}

impl PackedKvCache {
    pub(crate) fn new(layout: PackedPages, float32: bool, pages: usize) -> Result<Self> {
        let page_bytes = Self::page_bytes(&layout, float32);
        let bytes = Arc::new(RwLock::new(Mapped::zeroed(pages * page_bytes)?));
        Ok(Self { layout, float32, pages: LayerPages { page_bytes, bytes } })
    }

    pub(crate) fn page_bytes(layout: &PackedPages, float32: bool) -> usize {
        layout.page_values * if float32 { size_of::<f32>() } else { size_of::<bf16>() }
    }

    fn write(&self, cache: KvCacheId, token: Token<'_>, row: usize, values: &Tensor) -> Result<()> {
        let values = values.flatten_all()?.to_vec1::<f32>()?;
        let start = self.layout.address(self.layout.place(cache), token.tables, row, PAGE_TOKENS);
        let mut bytes = self.pages.bytes.write().unwrap_or_else(PoisonError::into_inner);
        if self.float32 {
            cast_slice_mut(&mut bytes)[start..][..values.len()].copy_from_slice(&values);
        } else {
            cast_slice_mut(&mut bytes)[start..].iter_mut().zip(values).for_each(|(to, it)| *to = bf16::from_f32(it));
        }
        Ok(())
    }

    fn read(&self, cache: KvCacheId, token: Token<'_>, rows: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        let place = self.layout.place(cache);
        let bytes = self.pages.bytes.read().unwrap_or_else(PoisonError::into_inner);
        let mut values = Vec::new();
        for start in rows.into_iter().map(|row| self.layout.address(place, token.tables, row, PAGE_TOKENS)) {
            match self.float32 {
                true => values.extend_from_slice(&cast_slice(&bytes)[start..][..place.width]),
                false => {
                    values.extend(cast_slice::<_, bf16>(&bytes)[start..][..place.width].iter().map(|it| it.to_f32()))
                }
            }
        }
        let rows = values.len() / place.width;
        Tensor::from_vec(values, (rows, place.width), &Device::Cpu)
    }
}

pub(crate) struct CompressedLayer<'a> {
    pub(crate) op: &'a CompressedMqa,
    pub(crate) cache: &'a PackedKvCache,
    pub(crate) rope: Rope,
    pub(crate) tokens: &'a [Token<'a>],
    pub(crate) vectors: &'a [Vec<f32>],
}

impl CompressedLayer<'_> {
    /// Stores the tokens and the entries that they complete, then attends.
    pub(crate) fn attend(&self, input: impl Fn(Columns) -> Result<Tensor>) -> Result<Tensor> {
        let Self { op, cache, tokens, .. } = *self;
        let rotation = Rotation::new(&self.rope, &Vec::from_iter(tokens.iter().map(|token| token.position)))?;
        let by_head = |columns, head_dim| input(columns)?.reshape((tokens.len(), (), head_dim));
        let kv = reference::rms_norm(&by_head(op.kv, op.kv.width)?, &self.vector(op.kv_norm)?, op.epsilon)?;
        self.append(op.cache, &rotation.rotate_last_pairs(&kv)?)?;
        for compressor in op.compressors() {
            self.append(compressor.pending, &Tensor::cat(&[input(compressor.values)?, input(compressor.gates)?], 1)?)?;
            self.compress(compressor)?;
        }

        let queries = reference::unweighted_rms_norm(&by_head(op.queries, op.kv.width)?, op.epsilon)?;
        let queries = rotation.rotate_last_pairs(&queries)?;
        let indexing = op.indexer.map(|indexer| {
            let queries = rotation.rotate_last_pairs(&by_head(indexer.queries, indexer.keys.width)?)?;
            Ok::<_, candle_core::Error>((indexer, queries, input(indexer.head_weights)?))
        });
        let (indexing, sinks) = (indexing.transpose()?, self.vector(op.sinks)?);
        let of_token = |(row, &token): (usize, &Token<'_>)| {
            let context = token.position + 1;
            let mut vectors = cache.read(op.cache, token, context.saturating_sub(op.window)..context)?;
            if let Some(compressor) = op.compressor.filter(|it| context >= it.ratio) {
                let mut entries = Vec::from_iter(0..context / compressor.ratio);
                if let Some((indexer, queries, head_weights)) =
                    indexing.as_ref().filter(|it| entries.len() > it.0.top_k)
                {
                    let keys = cache.read(indexer.keys.entries, token, entries)?;
                    let scores = reference::index_scores(&queries.get(row)?, &head_weights.get(row)?, &keys)?;
                    entries = reference::select_tokens(&scores, indexer.top_k);
                }
                vectors = Tensor::cat(&[vectors, cache.read(compressor.entries, token, entries)?], 0)?;
            }
            reference::shared_kv_mqa(&queries.get(row)?, &vectors, op.softmax_scale, &sinks)
        };
        let attended = Tensor::stack(&tokens.par_iter().enumerate().map(of_token).collect::<Result<Vec<_>>>()?, 0)?;
        rotation.inverse()?.rotate_last_pairs(&attended)?.flatten_from(1)
    }

    fn append(&self, cache: KvCacheId, rows: &Tensor) -> Result<()> {
        let write =
            |(row, &token): (usize, &Token<'_>)| self.cache.write(cache, token, token.position, &rows.get(row)?);
        self.tokens.iter().enumerate().try_for_each(write)
    }

    fn compress(&self, compressor: Compressor) -> Result<()> {
        let Compressor { ratio, width, pending, entries, .. } = compressor;
        let mut last_tokens = self.tokens.iter().filter(|token| (token.position + 1).is_multiple_of(ratio));
        last_tokens.try_for_each(|&token| {
            let end = token.position + 1;
            let run = self.cache.read(pending, token, end.saturating_sub(compressor.span())..end)?;
            let entry =
                reference::compress(&run, &self.vector(compressor.position_bias)?.reshape((ratio, ()))?, width)?;
            let normed = reference::rms_norm(&entry, &self.vector(compressor.norm)?, self.op.epsilon)?;
            let rotated =
                Rotation::new(&self.rope, &[end - ratio])?.rotate_last_pairs(&normed.reshape((1, 1, width))?)?;
            self.cache.write(entries, token, end / ratio - 1, &rotated)
        })
    }

    fn vector(&self, id: VectorId) -> Result<Tensor> {
        Tensor::new(self.vectors[id.0].as_slice(), &Device::Cpu)
    }
}
