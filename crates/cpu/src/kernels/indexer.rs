//! The indexer's scores for one token, over pages that hold keys as `attention` lays them out, and no values.

use super::attention::PAGE_TOKENS;
use super::packed::Cached;
use super::vector::Vector;
use super::{Isa, Kernel, LANES, accumulate, for_each_tile};

/// `Σ_heads weight * relu(query · key)` for every token of the pages.
pub(crate) fn index_scores<C: Cached>(
    isa: Isa,
    pages: &[&[[C; LANES]]],
    queries: &[f32],
    head_weights: &[f32],
) -> Vec<f32> {
    let mut scores = vec![0.0; pages.len() * PAGE_TOKENS];
    isa.run(IndexScores { pages, queries, head_weights, scores: &mut scores });
    scores
}

struct IndexScores<'a, C> {
    pages: &'a [&'a [[C; LANES]]],
    queries: &'a [f32],
    head_weights: &'a [f32],
    scores: &'a mut [f32],
}

impl<C: Cached> Kernel for IndexScores<'_, C> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        for (keys, scores) in self.pages.iter().zip(self.scores.chunks_mut(PAGE_TOKENS)) {
            for_each_tile!(self.head_weights.len(), V::TILE, [8, 4, 2, 1], |first, N| {
                let queries = std::array::from_fn(|n| &self.queries[(first + n) * keys.len()..]);
                for (dots, weight) in
                    accumulate([V::splat(0); N], keys, queries).iter().zip(&self.head_weights[first..])
                {
                    scores.iter_mut().zip(dots.floats()).for_each(|(score, dot)| *score += weight * dot.max(0.0));
                }
            });
        }
    }
}
