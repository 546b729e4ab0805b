//! A step's sequences and their cache: filled with random tokens, and read back.

use candle_core::{Device, Tensor};
use half::bf16;
use octavo_ops::Rope;
use octavo_ops::reference::{decode_e4m3, encode_e4m3};
use rayon::prelude::*;

use super::judge::AttentionCase;
use crate::driver::Ptr;
use crate::error::{Error, Result};
use crate::ops::batch::{Batch, KvCache, PAGE_TOKENS};
use crate::ops::tensor::Rows;
use crate::verify::{Fixture, Readback, SequenceShape, row_error, sampled_rows};

#[derive(Clone, Copy)]
pub(super) struct Plane {
    pub(super) width: usize,
    pub(super) fp8: bool,
    /// What the stored values are divided by.
    pub(super) scale: f32,
}

impl Plane {
    /// The error of a stored row. An FP8 value counts as right if it is the nearest to one within bf16's error of the
    /// exact.
    pub(super) fn error(self, stored: &[f32], exact: &[f32]) -> f32 {
        let excused = |(&stored, &exact): (&f32, &f32)| {
            let slack = exact.abs() / 64.0 + 1e-4;
            let [low, high] =
                [exact - slack, exact + slack].map(|near| self.scale * decode_e4m3(encode_e4m3(near / self.scale)));
            if self.fp8 && (low..=high).contains(&stored) { exact } else { stored }
        };
        row_error(&Vec::from_iter(stored.iter().zip(exact).map(excused)), exact)
    }

    fn token_bytes(self) -> usize {
        if self.fp8 { self.width } else { 2 * self.width }
    }

    fn get(self, plane: &[u8], place: usize) -> f32 {
        if self.fp8 { decode_e4m3(plane[place]) } else { bf16::from_le_bytes(plane.as_chunks().0[place]).to_f32() }
    }

    fn set(self, plane: &mut [u8], place: usize, value: f32) {
        match self.fp8 {
            true => plane[place] = encode_e4m3(value),
            false => plane.as_chunks_mut().0[place] = bf16::from_f32(value).to_le_bytes(),
        }
    }
}

/// The tokens of one sequence that are judged.
pub(super) struct SampledTokens {
    /// Each token's row of the batch.
    pub(super) rows: Vec<usize>,
    pub(super) positions: Vec<usize>,
}

impl SampledTokens {
    /// These tokens' entries in a tensor of the whole context.
    pub(super) fn select(&self, context: &Tensor) -> Result<Tensor> {
        let entries = self.positions.iter().map(|&position| context.get(position));
        Ok(Tensor::stack(&entries.collect::<Result<Vec<_>, _>>()?, 0)?)
    }
}

/// A step's sequences, by slot, and their cache.
#[derive(Clone)]
pub(super) struct TestKvCache {
    pub(super) sequences: Vec<SequenceShape>,
    pub(super) tables: Vec<Vec<i32>>,
    padding_rows: std::ops::Range<usize>,
    planes: Vec<Plane>,
    pub(super) cache: KvCache,
    pub(super) rope: Rope,
    thorough: bool,
}

impl TestKvCache {
    pub(super) fn new(
        fixture: &mut Fixture,
        case: &AttentionCase,
        rotated: usize,
        window: Option<usize>,
        planes: Vec<Plane>,
    ) -> Result<(Batch, Self)> {
        let (batch, empty) = Self::empty(fixture, case, rotated, window)?;
        Ok((batch, empty.beside(fixture, planes)?))
    }

    /// With block tables, but no memory.
    pub(super) fn empty(
        fixture: &mut Fixture,
        case: &AttentionCase,
        rotated: usize,
        window: Option<usize>,
    ) -> Result<(Batch, Self)> {
        let AttentionCase { step, thorough, .. } = case;
        let frequencies = (0..rotated / 2).map(|pair| 1e4f32.powf(-2.0 * pair as f32 / rotated as f32)).collect();
        let rope = Rope { frequencies, gain: 1.0 };
        let (mut batch, tables) = fixture.batch(&step.decodes, step.padding, &step.chunks, &rope)?;
        let sequences = [&step.decodes[..], &step.chunks].concat();
        let unused_page = tables.iter().map(Vec::len).sum::<usize>();
        let pages = unused_page + 1;
        if let Some(window) = window {
            // Pages behind the window have been given back, and may hold anything.
            let mut entries = vec![unused_page as i32; tables.len() * batch.table_stride];
            for ((entries, table), sequence) in entries.chunks_mut(batch.table_stride).zip(&tables).zip(&sequences) {
                let first_seen = (sequence.start + 1).saturating_sub(window) / PAGE_TOKENS;
                entries[first_seen..table.len()].copy_from_slice(&table[first_seen..]);
            }
            batch.block_tables = fixture.upload(&entries)?;
        }
        let cache = KvCache { start: Ptr::NULL, pages, scales: case.kv_scales() };
        let padding_rows = batch.decodes - step.padding..batch.decodes;
        let empty = Self { sequences, tables, padding_rows, planes: Vec::new(), cache, rope, thorough: *thorough };
        Ok((batch, empty))
    }

    /// Another cache of random tokens, under the same block tables.
    pub(super) fn beside(&self, fixture: &mut Fixture, planes: Vec<Plane>) -> Result<Self> {
        let token_bytes = token_bytes(&planes);
        let start = if self.thorough {
            // These bytes are NaN in either format.
            let mut bytes = vec![0xff; self.cache.pages * PAGE_TOKENS * token_bytes];
            for (sequence, table) in self.sequences.iter().zip(&self.tables) {
                for (position, index) in (0..sequence.start).flat_map(|at| (0..planes.len()).map(move |it| (at, it))) {
                    let plane = &mut bytes[plane_start(&planes, table[position / PAGE_TOKENS], index)..];
                    for place in places(planes[index].width, position % PAGE_TOKENS) {
                        planes[index].set(plane, place, 3.4 * (fixture.rng.f32() - 0.5));
                    }
                }
            }
            fixture.upload(&bytes)?
        } else {
            fixture.random_cache(self.cache.pages, token_bytes, planes[0].fp8)?.start
        };
        Ok(Self { planes, cache: KvCache { start, ..self.cache }, ..self.clone() })
    }

    /// Where each of a slot's positions lies.
    pub(super) fn cache_rows(&self, slot: usize) -> impl Iterator<Item = i32> {
        self.tables[slot].iter().flat_map(|page| page * PAGE_TOKENS as i32..(page + 1) * PAGE_TOKENS as i32)
    }

    pub(super) fn context_bytes(&self, window: Option<usize>) -> usize {
        let seen = |it: &SequenceShape| it.start.min(window.unwrap_or(it.start)) + it.tokens;
        token_bytes(&self.planes) * self.sequences.iter().map(seen).sum::<usize>()
    }

    /// The worst that `error` finds in some tokens of some slots.
    pub(super) fn judge(
        &self,
        reader: &Readback,
        output: Rows,
        error: impl Fn(usize, &SampledTokens) -> Result<f32>,
    ) -> Result<f32> {
        for row in self.padding_rows.clone() {
            if !reader.row(output, row)?.iter().all(|value| value.is_finite()) {
                return Err(Error::Wrong(format!("padding row {row} is not finite")));
            }
        }
        let (slots, tokens) = if self.thorough { (8, 10) } else { (3, 3) };
        let slots = if self.sequences.is_empty() { Vec::new() } else { sampled_rows(self.sequences.len(), slots) };
        slots.into_iter().try_fold(0f32, |worst, slot| {
            let before: usize = self.sequences[..slot].iter().map(|sequence| sequence.tokens).sum();
            let first_row = before + if before < self.padding_rows.start { 0 } else { self.padding_rows.len() };
            let sampled = sampled_rows(self.sequences[slot].tokens, tokens);
            let counted_from = |first: usize| sampled.iter().map(|index| first + index).collect();
            let tokens =
                SampledTokens { rows: counted_from(first_row), positions: counted_from(self.sequences[slot].start) };
            Ok(worst.max(error(slot, &tokens)?))
        })
    }

    /// `[context, width]`: a plane's values, times their scale, for each of the slot's tokens, the new ones included.
    pub(super) fn read_plane(&self, reader: &Readback, slot: usize, index: usize) -> Result<Tensor> {
        let plane = self.planes[index];
        let read = |&page: &i32| {
            let start = self.cache.start.add_bytes(plane_start(&self.planes, page, index));
            reader.values::<u8>(start, PAGE_TOKENS * plane.token_bytes())
        };
        let pages = self.tables[slot].iter().map(read).collect::<Result<Vec<_>>>()?;
        let context = self.sequences[slot].start + self.sequences[slot].tokens;
        let mut values = vec![0.0; context * plane.width];
        values.par_chunks_mut(plane.width).enumerate().for_each(|(position, row)| {
            for (value, place) in row.iter_mut().zip(places(plane.width, position % PAGE_TOKENS)) {
                *value = plane.scale * plane.get(&pages[position / PAGE_TOKENS], place);
            }
        });
        Ok(Tensor::from_vec(values, (context, plane.width), &Device::Cpu)?)
    }
}

fn token_bytes(planes: &[Plane]) -> usize {
    planes.iter().map(|plane| plane.token_bytes()).sum()
}

/// The byte at which a page's `index`th plane starts.
fn plane_start(planes: &[Plane], page: i32, index: usize) -> usize {
    PAGE_TOKENS * (page as usize * token_bytes(planes) + token_bytes(&planes[..index]))
}

/// Where a plane holds each of a token's values, by `plane.cuh`.
pub(super) fn places(width: usize, token: usize) -> impl Iterator<Item = usize> {
    (0..width).map(move |column| {
        let piece = column / 32 * 4 + column / 2 % 4;
        let pair = column / 8 % 4;
        token / 8 * 8 * width + piece / 8 * 512 + token % 8 * 64 + (piece ^ token) % 8 * 8 + 2 * pair + column % 2
    })
}
