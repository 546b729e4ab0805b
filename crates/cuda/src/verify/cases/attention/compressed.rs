//! Sets a step of DeepSeek-V4's attention up and judges it: the new tokens and entries, the selection and the output.

use std::collections::HashMap;
use std::fmt;

use candle_core::{Device, Tensor};
use octavo_ops::reference::{self, Rotation};
use octavo_ops::{BufferId, Columns, CompressedMqa, Compressor, EntryIndexer, KvCacheId, PackedPages, Rope, VectorId};
use serde::{Deserialize, Serialize};

use super::indexer::{ScoreRounding, checked, random_head_weights};
use super::judge::{AttentionCase, EPSILON, pairs, round_to_bf16};
use super::kv_cache::{TestKvCache, places};
use crate::driver::Ptr;
use crate::error::Result;
use crate::ops::attention::{CompressedLayer, INDEX_HEAD_DIM, KV_LORA_RANK, QK_ROPE_HEAD_DIM};
use crate::ops::batch::PAGE_TOKENS;
use crate::ops::tensor::Rows;
use crate::verify::{Cost, Expectation, Fixture, Readback, row_error, worst_row_error};

const PAIRS: usize = QK_ROPE_HEAD_DIM / 2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CompressedVariant {
    pub(super) window: usize,
    pub(super) ratio: Option<usize>,
    /// Its heads and its `top_k`. With an indexer, runs overlap.
    pub(super) indexer: Option<(usize, usize)>,
}

impl CompressedVariant {
    pub(super) fn of(op: &CompressedMqa) -> Self {
        let indexer = op.indexer.map(|indexer| (indexer.head_weights.width, indexer.top_k));
        Self { window: op.window, ratio: op.compressor.map(|compressor| compressor.ratio), indexer }
    }
}

impl fmt::Display for CompressedVariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a window of {}", self.window)?;
        self.ratio.iter().try_for_each(|ratio| write!(f, ", runs of {ratio}"))?;
        self.indexer.iter().try_for_each(|(heads, top_k)| write!(f, ", the top {top_k} by {heads} heads"))
    }
}

/// The random things that an operation names, by their ids.
#[derive(Default)]
struct Operands {
    buffers: Vec<Rows>,
    vectors: Vec<(Ptr, usize)>,
    caches: usize,
}

impl Operands {
    fn rows(&mut self, rows: Rows) -> Columns {
        self.buffers.push(rows);
        Columns { buffer: BufferId(self.buffers.len() - 1), first: 0, width: rows.width }
    }

    fn random_rows(&mut self, fixture: &mut Fixture, tokens: usize, width: usize) -> Result<Columns> {
        Ok(self.rows(fixture.random_rows(tokens, width + 8, 1.3)?.columns(8, width)))
    }

    fn vector(&mut self, start: Ptr, length: usize) -> VectorId {
        self.vectors.push((start, length));
        VectorId(self.vectors.len() - 1)
    }

    fn cache(&mut self) -> KvCacheId {
        self.caches += 1;
        KvCacheId(self.caches - 1)
    }

    fn compressor(
        &mut self,
        fixture: &mut Fixture,
        tokens: usize,
        [ratio, width, channels]: [usize; 3],
    ) -> Result<Compressor> {
        Ok(Compressor {
            ratio,
            width,
            values: self.random_rows(fixture, tokens, channels)?,
            gates: self.random_rows(fixture, tokens, channels)?,
            position_bias: self.vector(fixture.random_floats(ratio * channels, 1.0)?, ratio * channels),
            norm: self.vector(fixture.random_norm_weight(width)?, width),
            pending: self.cache(),
            entries: self.cache(),
        })
    }

    fn op(
        &mut self,
        fixture: &mut Fixture,
        tokens: usize,
        heads: usize,
        variant: CompressedVariant,
    ) -> Result<CompressedMqa> {
        let CompressedVariant { window, ratio, indexer } = variant;
        let sizes = |ratio, width| [ratio, width, if indexer.is_some() { 2 * width } else { width }];
        let indexer = indexer.zip(ratio).map(|((heads, top_k), ratio)| -> Result<_> {
            Ok(EntryIndexer {
                top_k,
                queries: self.random_rows(fixture, tokens, heads * INDEX_HEAD_DIM)?,
                head_weights: self.rows(random_head_weights(fixture, tokens, heads)?),
                keys: self.compressor(fixture, tokens, sizes(ratio, INDEX_HEAD_DIM))?,
            })
        });
        Ok(CompressedMqa {
            indexer: indexer.transpose()?,
            compressor: ratio.map(|ratio| self.compressor(fixture, tokens, sizes(ratio, KV_LORA_RANK))).transpose()?,
            queries: self.random_rows(fixture, tokens, heads * KV_LORA_RANK)?,
            kv: self.random_rows(fixture, tokens, KV_LORA_RANK)?,
            kv_norm: self.vector(fixture.random_norm_weight(KV_LORA_RANK)?, KV_LORA_RANK),
            epsilon: EPSILON,
            rope_pairs: if ratio.is_some() { PAIRS..2 * PAIRS } else { 0..PAIRS },
            window,
            sinks: self.vector(fixture.random_floats(heads, 5.0)?, heads),
            softmax_scale: (KV_LORA_RANK as f32).sqrt().recip(),
            cache: self.cache(),
            output: self.rows(fixture.poisoned_rows(tokens, heads * KV_LORA_RANK)?),
        })
    }
}

impl AttentionCase {
    pub(super) fn compressed(
        &self,
        fixture: &mut Fixture,
        heads: usize,
        variant: CompressedVariant,
    ) -> Result<Expectation> {
        let (mut batch, kv) = TestKvCache::empty(fixture, self, 4 * PAIRS, None)?;
        let mut operands = Operands::default();
        let op = operands.op(fixture, batch.tokens, heads, variant)?;
        let layout = PackedPages::of_layers([&op], PAGE_TOKENS);
        let (window_tables, pages) =
            fixture.window_tables(&mut batch, &kv.sequences, op.reach(), layout.window_parts)?;
        let pages = fixture.random_cache(pages, layout.page_values * size_of::<u16>() / PAGE_TOKENS, false)?.start;
        let selected = fixture.poisoned::<i32>(batch.tokens * op.indexer.map_or(1, |it| op.window + it.top_k))?;
        let (rows, vector) = (&|it: Columns| operands.buffers[it.buffer.0], &|id: VectorId| operands.vectors[id.0].0);
        CompressedLayer { op: &op, rows, vector, layout: &layout, pages, selected }.attend(
            &mut fixture.queue,
            self.config,
            &batch,
        );

        let entries = variant.ratio.map_or(0, |ratio| pairs(&kv.sequences, None) / ratio);
        let (indexed, attended) =
            variant.indexer.map_or((0, entries), |(heads, top_k)| (entries * heads, entries.min(batch.tokens * top_k)));
        let attended = attended + pairs(&kv.sequences, Some(op.window));
        let bf16_flops = 4 * attended * op.queries.width + 2 * indexed * INDEX_HEAD_DIM;
        let bytes = 2 * KV_LORA_RANK * (attended * kv.sequences.len() / batch.tokens + 2 * heads * batch.tokens);
        let rope = kv.rope.part(op.rope_pairs.clone());
        let rounding = ScoreRounding::new(self.config, &batch);
        Ok(Expectation::new(Cost { bytes, bf16_flops, fp8_flops: 0 }, move |reader| {
            kv.judge(reader, operands.buffers[op.output.buffer.0], |slot, tokens| {
                let main = Vec::from_iter(kv.tables[slot].iter().map(|&page| page as u32));
                let tables = [main.as_slice(), &window_tables[slot]];
                let sequence = Judge {
                    reader,
                    op: &op,
                    operands: &operands,
                    rope: &rope,
                    layout: &layout,
                    pages,
                    selected,
                    tables,
                    rounding,
                };
                let end = kv.sequences[slot].start + kv.sequences[slot].tokens;
                let mut errors = Vec::from_iter(
                    tokens.rows.iter().zip(&tokens.positions).map(|(&row, &at)| sequence.token(row, at)),
                );
                let newest_run = |it: &Compressor| end / it.ratio * it.ratio > kv.sequences[slot].start;
                errors.extend(op.compressors().filter(newest_run).map(|it| sequence.entry(it, end / it.ratio - 1)));
                errors.into_iter().try_fold(0f32, |worst, error| Ok(worst.max(error?)))
            })
        }))
    }
}

/// Of one sequence.
struct Judge<'a> {
    reader: &'a Readback<'a>,
    op: &'a CompressedMqa,
    operands: &'a Operands,
    rope: &'a Rope,
    layout: &'a PackedPages,
    pages: Ptr,
    selected: Ptr,
    tables: [&'a [u32]; 2],
    rounding: ScoreRounding,
}

impl Judge<'_> {
    fn token(&self, row: usize, position: usize) -> Result<f32> {
        let op = self.op;
        let rotation = Rotation::new(self.rope, &[position])?;
        let rotated = |heads: Tensor| round_to_bf16(&rotation.rotate_last_pairs(&heads.unsqueeze(0)?)?.squeeze(0)?);
        let input = |columns: Columns, width: usize| -> Result<Tensor> {
            Ok(self.reader.tensor(self.operands.buffers[columns.buffer.0], &[row])?.reshape(((), width))?)
        };
        let kv = reference::rms_norm(&input(op.kv, KV_LORA_RANK)?, &self.vector(op.kv_norm)?, EPSILON)?;
        let mut worst = worst_row_error(&self.stored(op.cache, [position])?, &rotated(kv)?, row_error)?;
        for Compressor { values, gates, pending, .. } in op.compressors() {
            let both = Tensor::cat(&[input(values, values.width)?, input(gates, gates.width)?], 1)?;
            worst = worst.max(worst_row_error(&self.pending(pending, position..position + 1)?, &both, row_error)?);
        }

        let context = position + 1;
        let mut vectors = self.stored(op.cache, context.saturating_sub(op.window)..context)?;
        if let Some(compressor) = op.compressor.filter(|it| context >= it.ratio) {
            let mut entries = Vec::from_iter(0..context / compressor.ratio);
            if let Some(indexer) = op.indexer.filter(|it| entries.len() > it.top_k) {
                let kibibyte = |entry| (self.address(compressor.entries, entry) / KV_LORA_RANK) as i32;
                let by_row: HashMap<i32, usize> = entries.iter().map(|&entry| (kibibyte(entry), entry)).collect();
                let list = self.selected.add::<i32>(row * (op.window + indexer.top_k) + vectors.dim(0)?);
                let listed = self.reader.values::<i32>(list, indexer.top_k)?;
                let queries = rotated(input(indexer.queries, INDEX_HEAD_DIM)?)?;
                let head_weights = input(indexer.head_weights, 1)?.squeeze(1)?;
                let scores =
                    self.rounding.scores(row, &queries, &head_weights, &self.stored(indexer.keys.entries, entries)?)?;
                entries = checked(
                    row,
                    &scores,
                    listed.iter().map(|it| by_row.get(it).copied().unwrap_or(usize::MAX)).collect(),
                )?;
            }
            vectors = Tensor::cat(&[vectors, self.stored(compressor.entries, entries)?], 0)?;
        }
        let queries = rotated(reference::unweighted_rms_norm(&input(op.queries, KV_LORA_RANK)?, EPSILON)?)?;
        let attended = reference::shared_kv_mqa(&queries, &vectors, op.softmax_scale, &self.vector(op.sinks)?)?;
        let expected = rotation.inverse()?.rotate_last_pairs(&attended.unsqueeze(0)?)?.squeeze(0)?;
        Ok(worst.max(worst_row_error(&input(op.output, KV_LORA_RANK)?, &expected, row_error)?))
    }

    fn entry(&self, compressor: Compressor, index: usize) -> Result<f32> {
        let Compressor { ratio, width, .. } = compressor;
        let end = (index + 1) * ratio;
        let run = self.pending(compressor.pending, end.saturating_sub(compressor.span())..end)?;
        let entry = reference::compress(&run, &self.vector(compressor.position_bias)?.reshape((ratio, ()))?, width)?;
        let normed = reference::rms_norm(&entry, &self.vector(compressor.norm)?, EPSILON)?.reshape((1, 1, width))?;
        let expected = Rotation::new(self.rope, &[end - ratio])?.rotate_last_pairs(&normed)?.squeeze(0)?;
        worst_row_error(&self.stored(compressor.entries, [index])?, &expected, row_error)
    }

    fn vector(&self, id: VectorId) -> Result<Tensor> {
        let (start, length) = self.operands.vectors[id.0];
        self.reader.vector(start, length)
    }

    fn address(&self, cache: KvCacheId, row: usize) -> usize {
        self.layout.address(self.layout.place(cache), self.tables, row, PAGE_TOKENS)
    }

    fn pending(&self, cache: KvCacheId, tokens: std::ops::Range<usize>) -> Result<Tensor> {
        let width = self.layout.place(cache).width;
        let rows = tokens.map(|token| self.reader.bf16(self.pages.add::<u16>(self.address(cache, token)), width));
        Ok(Tensor::new(rows.collect::<Result<Vec<_>>>()?, &Device::Cpu)?)
    }

    /// Rows of KV, each in the stored order, or an indexer's keys, which make a plane.
    fn stored(&self, cache: KvCacheId, rows: impl IntoIterator<Item = usize>) -> Result<Tensor> {
        let place = self.layout.place(cache);
        let together = if place.width == INDEX_HEAD_DIM { PAGE_TOKENS / place.ratio } else { 1 };
        let mut read = (usize::MAX, Vec::new());
        let mut values = Vec::new();
        for row in rows {
            if read.0 != row / together {
                let start = self.pages.add::<u16>(self.address(cache, row / together * together));
                read = (row / together, self.reader.bf16(start, together * place.width)?);
            }
            let in_row = |at: usize| if together == 1 { at / 512 * 64 + at % 512 } else { at };
            values.extend(places(place.width, row % together).map(|at| read.1[in_row(at)]));
        }
        Ok(Tensor::from_vec(values, ((), place.width), &Device::Cpu)?)
    }
}
