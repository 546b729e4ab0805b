//! Sets one step up and judges it: the cache must hold the new tokens, and the output must be attention over the cache.

use std::fmt;

use octavo_ops::reference::{attend, dot, rms_norm, rotate_halves, rotate_pairs, round_bf16};
use octavo_ops::{Columns, Format, Gqa, KvCacheId, Matrix, MatrixId, Mla, VectorId};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::Step;
use super::kv_cache::{Plane, Stage, Token};
use crate::error::Result;
use crate::ops::attention::{Expansion, GqaOperands, LATENT, Method, MlaOperands, PLAIN, ROTARY, VALUE};
use crate::ops::tensor::Rows;
use crate::verify::{Cost, Expectation, Fixture, SequenceShape, row_error, sampled_rows};

const EPSILON: f32 = 1e-6;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Heads {
    Grouped { heads: usize, kv_heads: usize, head_dim: usize },
    Latent { heads: usize, format: Format },
}

impl Heads {
    pub(super) fn family(self) -> &'static str {
        if matches!(self, Self::Grouped { .. }) { "gqa" } else { "mla" }
    }
}

impl fmt::Display for Heads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Grouped { heads, kv_heads, head_dim } => write!(f, "{heads}/{kv_heads} heads of {head_dim}"),
            Self::Latent { heads, .. } => write!(f, "{heads} heads"),
        }
    }
}

pub(super) struct Setting {
    pub(super) method: Method,
    pub(super) heads: Heads,
    pub(super) step: Step,
    /// Samples more, and fills the cache with NaN past each sequence's end.
    pub(super) thorough: bool,
}

impl Setting {
    pub(super) fn build(&self, fixture: &mut Fixture) -> Result<Expectation> {
        match self.heads {
            Heads::Grouped { heads, kv_heads, head_dim } => self.grouped(fixture, heads, kv_heads, head_dim),
            Heads::Latent { heads, format } => self.latent(fixture, heads, format),
        }
    }

    fn grouped(&self, fixture: &mut Fixture, heads: usize, kv_heads: usize, head_dim: usize) -> Result<Expectation> {
        let (batch, stage) = Stage::new(
            fixture,
            self,
            head_dim,
            vec![Plane { width: head_dim, fp8: self.method.fp8_kv_cache }; 2 * kv_heads],
        )?;
        let (width, kv_width, scale) = (heads * head_dim, kv_heads * head_dim, 1.0 / (head_dim as f32).sqrt());
        let projected = fixture.random_rows(batch.tokens, width + 2 * kv_width, 1.0)?;
        let operands = GqaOperands {
            queries: projected.columns(0, width),
            keys: projected.columns(width, kv_width),
            values: projected.columns(width + kv_width, kv_width),
            output: fixture.poisoned_rows(batch.tokens, width + 8)?.columns(8, width),
            cache: stage.cache,
        };
        let [queries, keys, values, output] = [UNUSED; 4];
        let op =
            Gqa { queries, keys, values, heads, kv_heads, head_dim, softmax_scale: scale, cache: KvCacheId(0), output };
        self.method.grouped(&mut fixture.queue, &batch, &op, operands);

        let bytes = stage.context_bytes() + 4 * (width + kv_width) * batch.tokens;
        let work = Cost { bytes, bf16_flops: 4 * width * pairs(&stage.sequences), ..Cost::default() };
        Ok(Expectation::new(work, move |reader| {
            stage.judge(reader, operands.output, |slot, tokens| {
                let mut worst = 0f32;
                for kv_head in sampled_rows(kv_heads, 3) {
                    let keys = stage.read_plane(reader, slot, 2 * kv_head)?;
                    let values = stage.read_plane(reader, slot, 2 * kv_head + 1)?;
                    for &Token { row, position } in tokens {
                        let head_of = |rows: Rows, head| reader.row(rows.columns(head * head_dim, head_dim), row);
                        let rotated = |rows, head| -> Result<Vec<f32>> {
                            let mut values = head_of(rows, head)?;
                            rotate_halves(&mut values, &stage.rope, position);
                            Ok(values.into_iter().map(round_bf16).collect())
                        };
                        worst = worst.max(stage.planes[0].error(&keys[position], &rotated(operands.keys, kv_head)?));
                        worst =
                            worst.max(stage.planes[1].error(&values[position], &head_of(operands.values, kv_head)?));
                        let (keys, values) = (slices(&keys[..=position]), slices(&values[..=position]));
                        for head in sampled_rows(heads / kv_heads, 3).iter().map(|at| kv_head * heads / kv_heads + at) {
                            let expected = attend(&rotated(operands.queries, head)?, &keys, &values, scale);
                            worst = worst.max(row_error(&head_of(operands.output, head)?, &expected));
                        }
                    }
                }
                Ok(worst)
            })
        }))
    }

    fn latent(&self, fixture: &mut Fixture, heads: usize, format: Format) -> Result<Expectation> {
        const QUERY: usize = PLAIN + ROTARY;
        let planes = [Plane { width: LATENT, fp8: self.method.fp8_kv_cache }, Plane { width: ROTARY, fp8: false }];
        let (batch, stage) = Stage::new(fixture, self, ROTARY, planes.to_vec())?;
        let op = Mla {
            queries: UNUSED,
            latent: UNUSED,
            latent_norm: VectorId(0),
            epsilon: EPSILON,
            kv_b_proj: MatrixId(0),
            heads,
            qk_nope_head_dim: PLAIN,
            qk_rope_head_dim: ROTARY,
            v_head_dim: VALUE,
            kv_lora_rank: LATENT,
            softmax_scale: 1.0 / (QUERY as f32).sqrt(),
            cache: KvCacheId(0),
            output: UNUSED,
        };
        let weight =
            fixture.random_weight(Matrix { experts: 1, rows: heads * (PLAIN + VALUE), cols: LATENT, format })?;
        let operands = MlaOperands {
            queries: fixture.random_rows(batch.tokens, heads * QUERY + 8, 1.0)?.columns(8, heads * QUERY),
            latent: fixture.random_rows(batch.tokens, LATENT + ROTARY + 8, 1.3)?.columns(8, LATENT + ROTARY),
            output: fixture.poisoned_rows(batch.tokens, heads * VALUE + 8)?.columns(8, heads * VALUE),
            latent_norm: fixture.random_norm_weight(LATENT)?,
            expansion: Expansion::new(&mut fixture.queue, &mut fixture.memory, &op, weight)?,
            cache: stage.cache,
        };
        fixture.end_setup();
        self.method.latent(&mut fixture.queue, &batch, &op, operands);

        let bytes = stage.context_bytes() + 2 * heads * (QUERY + VALUE) * batch.tokens + weight.matrix.bytes();
        let gemm = pairs(&self.step.decodes) * (2 * LATENT + ROTARY)
            + pairs(&self.step.chunks) * (QUERY + VALUE)
            + batch.tokens * (PLAIN + VALUE) * LATENT;
        let work = Cost { bytes, bf16_flops: 2 * heads * gemm, fp8_flops: 0 };
        Ok(Expectation::new(work, move |reader| {
            let (weight, norm) = (reader.weight(weight, 0)?, reader.values(operands.latent_norm, LATENT)?);
            let rounded_row = |row| Vec::from_iter(weight.row(row).into_iter().map(round_bf16));
            let rows_of = |head: usize| Vec::from_iter((head * (PLAIN + VALUE)..).take(PLAIN + VALUE).map(rounded_row));
            let heads: Vec<_> = sampled_rows(heads, 4).into_par_iter().map(|head| (head, rows_of(head))).collect();
            stage.judge(reader, operands.output, |slot, tokens| {
                let mut cached = stage.read_plane(reader, slot, 0)?;
                cached.iter_mut().zip(stage.read_plane(reader, slot, 1)?).for_each(|(latent, key)| latent.extend(key));
                let mut worst = 0f32;
                for &Token { row, position } in tokens {
                    let mut new = reader.row(operands.latent, row)?;
                    rotate_pairs(&mut new[LATENT..], &stage.rope, position);
                    let (latent, key) = cached[position].split_at(LATENT);
                    worst = worst.max(planes[0].error(latent, &rms_norm(&new[..LATENT], &norm, EPSILON)));
                    worst = worst.max(row_error(key, &new[LATENT..]));
                    let (queries, output) = (reader.row(operands.queries, row)?, reader.row(operands.output, row)?);
                    let errors = heads.par_iter().map(|(head, weights)| {
                        let mut query = queries[head * QUERY..][..QUERY].to_vec();
                        rotate_pairs(&mut query[PLAIN..], &stage.rope, position);
                        query.iter_mut().for_each(|value| *value = round_bf16(*value));
                        let expected = attend_absorbed(&query, weights, &cached[..=position], op.softmax_scale);
                        row_error(&output[head * VALUE..][..VALUE], &expected)
                    });
                    worst = worst.max(errors.reduce(|| 0.0, f32::max));
                }
                Ok(worst)
            })
        }))
    }
}

/// The kernels take their operands apart from the operation.
const UNUSED: Columns = Columns { buffer: octavo_ops::BufferId(0), first: 0, width: 0 };

/// One head of latent attention, from its rotated query and its rows of `kv_b_proj`.
fn attend_absorbed(query: &[f32], weights: &[Vec<f32>], cached: &[Vec<f32>], scale: f32) -> Vec<f32> {
    let (key_rows, value_rows) = weights.split_at(PLAIN);
    let absorb = |column: usize| key_rows.iter().zip(query).map(|(row, value)| row[column] * value).sum();
    let absorbed: Vec<f32> = (0..LATENT).map(absorb).chain(query[PLAIN..].iter().copied()).collect();
    let latents: Vec<_> = cached.iter().map(|token| &token[..LATENT]).collect();
    let mixed = attend(&absorbed, &slices(cached), &latents, scale);
    value_rows.iter().map(|row| dot(row, &mixed)).collect()
}

fn slices(rows: &[Vec<f32>]) -> Vec<&[f32]> {
    rows.iter().map(Vec::as_slice).collect()
}

/// Of a query and a key that it sees.
fn pairs(sequences: &[SequenceShape]) -> usize {
    sequences.iter().map(|sequence| sequence.tokens * (2 * sequence.start + sequence.tokens + 1) / 2).sum()
}
