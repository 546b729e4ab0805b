//! Causal attention of some queries over one head of a paged cache.
//!
//! A page holds 32 tokens. Its keys lie with the tokens in the lanes and its values with the dimensions in the lanes,
//! so that the scores and their mix of the values are both plain [`accumulate`]s.

use std::ops::Range;

use super::elementwise::softmax;
use super::packed::Cached;
use super::vector::Vector;
use super::{Isa, Kernel, LANES, accumulate, for_each_tile};

pub(crate) const PAGE_TOKENS: usize = LANES;

/// The layout of one head's part of a page: a line for each key dimension, then for each 32 value dimensions a line
/// for each token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadShape {
    pub(crate) key_dim: usize,
    pub(crate) v_head_dim: usize,
}

impl HeadShape {
    pub(crate) fn lines(self) -> usize {
        self.key_dim + self.v_head_dim.div_ceil(LANES) * PAGE_TOKENS
    }

    pub(crate) fn store<C: Cached>(self, page: &mut [[C; LANES]], token: usize, key: &[f32], value: &[f32]) {
        let (keys, values) = page.split_at_mut(self.key_dim);
        keys.iter_mut().zip(key).for_each(|(line, &element)| line[token] = C::narrow(element));
        for (line, elements) in values.iter_mut().skip(token).step_by(PAGE_TOKENS).zip(value.chunks(LANES)) {
            line.iter_mut().zip(elements).for_each(|(stored, &element)| *stored = C::narrow(element));
        }
    }
}

pub(crate) struct Query<'a> {
    pub(crate) vector: &'a [f32],
    /// The tokens that the query sees, at least one. Neither end falls from one query to the next.
    pub(crate) visible: Range<usize>,
    /// If only some of those count, their positions in rising order.
    pub(crate) selected: Option<&'a [usize]>,
    pub(crate) output: &'a mut [f32],
    pub(crate) lse: &'a mut f32,
}

pub(crate) fn attend<C: Cached>(isa: Isa, pages: &[&[[C; LANES]]], queries: &mut [Query<'_>], scale: f32) {
    isa.run(Attention { pages, queries, scale });
}

struct Attention<'a, 'q, C> {
    pages: &'a [&'a [[C; LANES]]],
    queries: &'a mut [Query<'q>],
    scale: f32,
}

impl<C: Cached> Kernel for Attention<'_, '_, C> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let mut weights = Vec::new();
        for_each_tile!(self.queries.len(), V::TILE, [8, 4, 2, 1], |first, N| {
            tile::<V, C, N>(self.pages, &mut self.queries[first..first + N], self.scale, &mut weights)
        });
    }
}

#[inline(always)]
fn tile<V: Vector, C: Cached, const N: usize>(
    pages: &[&[[C; LANES]]],
    queries: &mut [Query<'_>],
    scale: f32,
    weights: &mut Vec<f32>,
) {
    let key_dim = queries[0].vector.len();
    let v_head_dim = queries[0].output.len();
    let skipped = queries[0].visible.start / PAGE_TOKENS * PAGE_TOKENS;
    let tokens = queries[N - 1].visible.end - skipped;
    let pages = &pages[skipped / PAGE_TOKENS..][..tokens.div_ceil(PAGE_TOKENS)];
    let stride = pages.len() * PAGE_TOKENS;
    weights.resize(N * stride, 0.0);

    let vectors = std::array::from_fn(|n| queries[n].vector);
    for (index, page) in pages.iter().enumerate() {
        let scores = accumulate([V::splat(0); N], &page[..key_dim], vectors);
        for (n, scores) in scores.iter().enumerate() {
            weights[n * stride + index * PAGE_TOKENS..][..PAGE_TOKENS].copy_from_slice(&scores.floats());
        }
    }
    for (query, weights) in queries.iter_mut().zip(weights.chunks_mut(stride)) {
        let seen = query.visible.start - skipped..query.visible.end - skipped;
        if let Some(selected) = query.selected {
            let mut selected = selected.iter().peekable();
            let others = query.visible.clone().filter(|position| selected.next_if_eq(&position).is_none());
            others.for_each(|position| weights[position - skipped] = f32::NEG_INFINITY);
        }
        *query.lse = softmax(&mut weights[seen.clone()], scale);
        weights[..seen.start].fill(0.0);
        weights[seen.end..].fill(0.0);
    }
    for first_dim in (0..v_head_dim).step_by(LANES) {
        let mut sums = [V::splat(0); N];
        for (index, page) in pages.iter().enumerate() {
            // The rest of the last page may hold anything, even NaN, which a weight of zero would not hide.
            let first = index * PAGE_TOKENS;
            let count = PAGE_TOKENS.min(tokens - index * PAGE_TOKENS);
            let lines = &page[key_dim + first_dim / LANES * PAGE_TOKENS..][..count];
            sums = accumulate(sums, lines, std::array::from_fn(|n| &weights[n * stride + first..]));
        }
        let count = LANES.min(v_head_dim - first_dim);
        for (query, sums) in queries.iter_mut().zip(sums) {
            query.output[first_dim..][..count].copy_from_slice(&sums.floats()[..count]);
        }
    }
}
