//! Sets an indexer up and judges it: its cache must hold the new keys, and it must have selected the best tokens.

use std::collections::HashMap;

use candle_core::Tensor;
use half::bf16;
use octavo_ops::Indexer;
use octavo_ops::reference::{self, Rotation};
use serde::{Deserialize, Serialize};

use super::judge::round_to_bf16;
use super::kv_cache::{Plane, SampledTokens, TestKvCache};
use crate::driver::Ptr;
use crate::error::{Error, Result};
use crate::ops::attention::{AttentionConfig, INDEX_HEAD_DIM, IndexerOperands};
use crate::ops::batch::Batch;
use crate::ops::tensor::Rows;
use crate::verify::{Fixture, Readback, row_error, worst_row_error};

/// Two scores may change places if they differ by this share of a row's largest. A query that rounds to the other side
/// in bf16 moves a score by a third of that at most.
const SCORE_SLACK: f32 = 2e-3;

/// What a model adds to DeepSeek-V3's attention.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SparseVariant {
    pub(super) qk_nope_head_dim: usize,
    pub(super) v_head_dim: usize,
    pub(super) index_heads: usize,
    pub(super) interleaved: bool,
    pub(super) top_k: usize,
}

pub(super) struct TestIndexer {
    pub(super) operands: IndexerOperands,
    pub(super) selected: Ptr,
    top_k: usize,
    keys: TestKvCache,
}

impl TestIndexer {
    pub(super) fn new(fixture: &mut Fixture, variant: SparseVariant, tokens: usize, kv: &TestKvCache) -> Result<Self> {
        let SparseVariant { index_heads, interleaved, top_k, .. } = variant;
        let keys = kv.beside(fixture, vec![Plane { width: INDEX_HEAD_DIM, fp8: false, scale: 1.0 }])?;
        let projected = fixture.random_rows(tokens, (index_heads + 1) * INDEX_HEAD_DIM, 1.0)?;
        let operands = IndexerOperands {
            queries: projected.columns(INDEX_HEAD_DIM, index_heads * INDEX_HEAD_DIM),
            key: projected.columns(0, INDEX_HEAD_DIM),
            head_weights: random_head_weights(fixture, tokens, index_heads)?,
            key_norm: fixture.random_norm_weight(INDEX_HEAD_DIM)?,
            key_bias: fixture.random_floats(INDEX_HEAD_DIM, 0.3)?,
            interleaved,
            cache: keys.cache.start,
        };
        Ok(Self { operands, selected: fixture.poisoned::<i32>(tokens * top_k)?, top_k, keys })
    }

    /// The error of the stored keys, and the positions that each of the tokens has selected.
    pub(super) fn judge(
        &self,
        reader: &Readback,
        slot: usize,
        tokens: &SampledTokens,
        rounding: ScoreRounding,
    ) -> Result<(f32, Vec<Vec<usize>>)> {
        let IndexerOperands { queries, key, head_weights, key_norm, key_bias, interleaved, .. } = self.operands;
        let rotation = Rotation::new(&self.keys.rope, &tokens.positions)?;
        let rotated = |heads: Tensor| {
            let heads = heads.reshape((tokens.rows.len(), (), INDEX_HEAD_DIM))?;
            if interleaved { rotation.rotate_pairs(&heads) } else { rotation.rotate_halves(&heads) }
        };
        let (weight, bias) = (reader.vector(key_norm, INDEX_HEAD_DIM)?, reader.vector(key_bias, INDEX_HEAD_DIM)?);
        let new_keys = reference::layer_norm(&reader.tensor(key, &tokens.rows)?, &weight, &bias, Indexer::EPSILON)?;
        let keys = self.keys.read_plane(reader, slot, 0)?;
        let key_error = worst_row_error(&tokens.select(&keys)?, &rotated(new_keys)?.squeeze(1)?, row_error)?;

        let queries = round_to_bf16(&rotated(reader.tensor(queries, &tokens.rows)?)?)?;
        let head_weights = reader.tensor(head_weights, &tokens.rows)?;
        let positions: HashMap<i32, usize> = self.keys.cache_rows(slot).zip(0..).collect();
        let selection = |(index, (&row, &position)): (usize, (&usize, &usize))| {
            if position < self.top_k {
                return Ok(Vec::from_iter(0..=position));
            }
            let cache_rows = reader.values::<i32>(self.selected.add::<i32>(row * self.top_k), self.top_k)?;
            let selected = Vec::from_iter(cache_rows.iter().map(|it| positions.get(it).copied().unwrap_or(usize::MAX)));
            let context = keys.narrow(0, 0, position + 1)?;
            let scores = rounding.scores(row, &queries.get(index)?, &head_weights.get(index)?, &context)?;
            checked(row, &scores, selected)
        };
        Ok((key_error, tokens.rows.iter().zip(&tokens.positions).enumerate().map(selection).collect::<Result<_>>()?))
    }
}

/// The rows that score in INT8, which the reference must then round alike.
#[derive(Clone, Copy)]
pub(super) struct ScoreRounding {
    first_int8_row: usize,
}

impl ScoreRounding {
    pub(super) fn new(config: AttentionConfig, batch: &Batch) -> Self {
        Self { first_int8_row: if config.scores_prompts_in_int8() { batch.decodes } else { batch.tokens } }
    }

    pub(super) fn scores(self, row: usize, queries: &Tensor, head_weights: &Tensor, keys: &Tensor) -> Result<Vec<f32>> {
        if row < self.first_int8_row {
            return Ok(reference::index_scores(queries, head_weights, keys)?);
        }
        Ok(reference::index_scores(&round_to_int8(queries)?, head_weights, &round_to_int8(keys)?)?)
    }
}

/// As `kernels/attention/indexer_int8.cuh` does, to each head or key.
fn round_to_int8(heads: &Tensor) -> Result<Tensor> {
    let mut values = heads.flatten_all()?.to_vec1::<f32>()?;
    for head in values.chunks_mut(INDEX_HEAD_DIM) {
        let amax = head.iter().fold(1e-30, |amax: f32, value| amax.max(value.abs()));
        let whole = |value: f32| (f64::from(value) * f64::from(127.0 / amax)).round_ties_even() as f32;
        head.iter_mut().for_each(|value| *value = whole(*value) * amax / 127.0);
    }
    Ok(Tensor::from_vec(values, heads.shape(), heads.device())?)
}

/// Every third row has only one head that counts, so that half of its scores tie at zero.
pub(super) fn random_head_weights(fixture: &mut Fixture, tokens: usize, heads: usize) -> Result<Rows> {
    let counts = |index: usize| index / heads % 3 != 1 || index % heads == 5;
    let weight = |index| bf16::from_f32(if counts(index) { fixture.rng.f32() - 0.5 } else { 0.0 }).to_bits();
    let weights = Vec::from_iter((0..tokens * heads).map(weight));
    Ok(Rows::packed(fixture.upload(&weights)?, heads))
}

/// Passes a row's selection on if it is right.
pub(super) fn checked(row: usize, scores: &[f32], selected: Vec<usize>) -> Result<Vec<usize>> {
    match fault(scores, &selected) {
        Some(fault) => Err(Error::Wrong(format!("the indexer's selection for row {row} {fault}"))),
        None => Ok(selected),
    }
}

/// Says how a selection differs from the reference's by more than rounding explains.
fn fault(scores: &[f32], selected: &[usize]) -> Option<String> {
    if !selected.is_sorted_by(|left, right| left < right) || selected.last() >= Some(&scores.len()) {
        return Some("is not a rising list of tokens from its context".into());
    }
    let best = reference::select_tokens(scores, selected.len());
    let lacking = |list: &[usize], from: &[usize]| {
        Vec::from_iter(from.iter().copied().filter(|it| list.binary_search(it).is_err()))
    };
    let (missed, wrong) = (lacking(selected, &best), lacking(&best, selected));
    let slack = SCORE_SLACK * scores.iter().fold(0f32, |largest, score| largest.max(score.abs()));
    let threshold = best.iter().map(|&token| scores[token]).fold(f32::INFINITY, f32::min);
    if let Some(token) = missed.iter().chain(&wrong).find(|&&token| (scores[token] - threshold).abs() > slack) {
        return Some(format!("is wrong about token {token}, which scores {} against {threshold}", scores[*token]));
    }
    // A score well under zero in each head that counts is zero however it is rounded, so most such ties are exact.
    let first_tie_missed = missed.iter().find(|&&token| scores[token] == 0.0)?;
    let later_ties = wrong.iter().filter(|&&token| scores[token] == 0.0 && token > *first_tie_missed).count();
    (later_ties > 1 + selected.len() / 256).then(|| "gives ties to later tokens".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selection_may_differ_from_the_best_only_by_rounding() {
        let scores = [0.0, 5.0, 0.0, 1.0, 0.0, 1.001, 0.0, -2.0];
        let said = |selected: &[usize]| fault(&scores, selected).unwrap_or_default();
        assert_eq!([said(&[1, 5]), said(&[1, 3]), said(&[0, 1, 2, 3, 5])], ["", "", ""]);
        assert!(said(&[3, 5]).contains("token 1"));
        assert!(said(&[1, 3, 4, 5, 6]).contains("ties"));
        assert!([said(&[5, 1]), said(&[1, 1]), said(&[1, 8])].iter().all(|fault| fault.contains("rising")));
    }
}
