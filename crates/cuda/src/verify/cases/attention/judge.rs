//! Sets one step up and judges it: the cache must hold the new tokens, and the output must be attention over the cache.

use std::fmt;

use candle_core::{DType, Device, IndexOp, Tensor};
use octavo_ops::reference::{self, Rotation};
use octavo_ops::{Columns, Format, Gqa, KvCacheId, KvScales, QkNorm, VectorId};
use serde::{Deserialize, Serialize};

use super::StepRows;
use super::compressed::CompressedVariant;
use super::indexer::SparseVariant;
use super::kv_cache::{Plane, TestKvCache};
use crate::error::Result;
use crate::ops::attention::{AttentionConfig, GqaOperands};
use crate::ops::tensor::Rows;
use crate::verify::{Cost, Expectation, Fixture, SequenceShape, row_error, sampled_rows, worst_row_error};

pub(super) const EPSILON: f32 = 1e-6;
/// Far from one and from each other, so that a kernel which ignores or swaps a scale fails.
const FP8_SCALES: KvScales = KvScales { key: 1.4, value: 0.45 };

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum AttentionHeads {
    Gqa {
        heads: usize,
        kv_heads: usize,
        head_dim: usize,
        variant: GqaVariant,
    },
    Mla {
        heads: usize,
        format: Format,
    },
    /// One rank's heads, of `ranks` that divide each context.
    ContextParallel {
        heads: usize,
        format: Format,
        ranks: usize,
    },
    SparseMla {
        heads: usize,
        format: Format,
        variant: SparseVariant,
    },
    Compressed {
        heads: usize,
        variant: CompressedVariant,
    },
}

/// What a model adds to Llama's attention.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GqaVariant {
    /// How many values RoPE turns, if not all.
    pub(super) partial_rope: Option<usize>,
    pub(super) has_qk_norm: bool,
    pub(super) window: Option<usize>,
    pub(super) has_sinks: bool,
}

impl GqaVariant {
    pub(super) const PLAIN: Self = Self { partial_rope: None, has_qk_norm: false, window: None, has_sinks: false };

    pub(super) const fn of(self, heads: usize, kv_heads: usize, head_dim: usize) -> AttentionHeads {
        AttentionHeads::Gqa { heads, kv_heads, head_dim, variant: self }
    }
}

impl AttentionHeads {
    pub(super) fn family(self) -> &'static str {
        match self {
            Self::Gqa { .. } => "gqa",
            Self::Mla { .. } | Self::ContextParallel { .. } => "mla",
            Self::SparseMla { .. } => "sparse",
            Self::Compressed { .. } => "compressed",
        }
    }
}

impl fmt::Display for AttentionHeads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gqa { heads, kv_heads, head_dim, variant } => {
                write!(f, "{heads}/{kv_heads} heads of {head_dim}")?;
                let additions = [
                    variant.has_qk_norm.then(|| "normed".into()),
                    variant.partial_rope.map(|width| format!("RoPE on {width}")),
                    variant.window.map(|window| format!("a window of {window}")),
                    variant.has_sinks.then(|| "sinks".into()),
                ];
                additions.iter().flatten().try_for_each(|addition| write!(f, ", {addition}"))
            }
            Self::Mla { heads, .. } => write!(f, "{heads} heads"),
            Self::ContextParallel { heads, ranks, .. } => write!(f, "{heads} heads on each of {ranks} ranks"),
            Self::Compressed { heads, variant } => write!(f, "{heads} heads, {variant}"),
            Self::SparseMla { heads, variant: SparseVariant { v_head_dim, index_heads, top_k, .. }, .. } => {
                write!(f, "{heads} heads of {v_head_dim}, the top {top_k} by {index_heads} heads")
            }
        }
    }
}

pub(super) struct AttentionCase {
    pub(super) config: AttentionConfig,
    pub(super) heads: AttentionHeads,
    pub(super) step: StepRows,
    /// Samples more, and fills the cache with NaN past each sequence's end.
    pub(super) thorough: bool,
}

impl AttentionCase {
    pub(super) fn build(&self, fixture: &mut Fixture) -> Result<Expectation> {
        match self.heads {
            AttentionHeads::Gqa { heads, kv_heads, head_dim, variant } => {
                self.gqa(fixture, [heads, kv_heads, head_dim], variant)
            }
            AttentionHeads::Mla { heads, format } => self.mla(fixture, [heads, 1], format, None),
            AttentionHeads::ContextParallel { heads, format, ranks } => self.mla(fixture, [heads, ranks], format, None),
            AttentionHeads::Compressed { heads, variant } => self.compressed(fixture, heads, variant),
            AttentionHeads::SparseMla { heads, format, variant } => {
                self.mla(fixture, [heads, 1], format, Some(variant))
            }
        }
    }

    pub(super) fn kv_scales(&self) -> KvScales {
        if self.config.fp8_kv_cache { FP8_SCALES } else { KvScales::ONE }
    }

    fn gqa(
        &self,
        fixture: &mut Fixture,
        [heads, kv_heads, head_dim]: [usize; 3],
        variant: GqaVariant,
    ) -> Result<Expectation> {
        let GqaVariant { has_qk_norm, window, has_sinks, .. } = variant;
        let rotary_dim = variant.partial_rope.unwrap_or(head_dim);
        let KvScales { key, value } = self.kv_scales();
        let planes = [key, value].map(|scale| Plane { width: head_dim, fp8: self.config.fp8_kv_cache, scale });
        let (batch, kv) = TestKvCache::new(fixture, self, rotary_dim, window, planes.repeat(kv_heads))?;
        let width = heads * head_dim;
        let kv_width = kv_heads * head_dim;
        let scale = 1.0 / (head_dim as f32).sqrt();
        let projected = fixture.random_rows(batch.tokens, width + 2 * kv_width, 1.0)?;
        let operands = GqaOperands {
            queries: projected.columns(0, width),
            keys: projected.columns(width, kv_width),
            values: projected.columns(width + kv_width, kv_width),
            output: fixture.poisoned_rows(batch.tokens, width + 8)?.columns(8, width),
            cache: kv.cache,
            qk_norm: [fixture.random_norm_weight(head_dim)?, fixture.random_norm_weight(head_dim)?],
            // Some take most of the softmax, and some none of it.
            sinks: fixture.random_floats(heads, 5.0)?,
        };
        let [queries, keys, values, output] = [UNUSED; 4];
        let op = Gqa {
            queries,
            keys,
            values,
            heads,
            kv_heads,
            head_dim,
            rotary_dim,
            qk_norm: has_qk_norm.then_some(QkNorm {
                query_weight: VectorId(0),
                key_weight: VectorId(0),
                epsilon: EPSILON,
            }),
            softmax_scale: scale,
            window,
            sinks: has_sinks.then_some(VectorId(0)),
            cache: KvCacheId(0),
            output,
        };
        self.config.gqa(&mut fixture.queue, &batch, &op, operands);

        let bytes = kv.context_bytes(window) + 4 * (width + kv_width) * batch.tokens;
        let work = Cost { bytes, bf16_flops: 4 * width * pairs(&kv.sequences, window), ..Cost::default() };
        Ok(Expectation::new(work, move |reader| {
            kv.judge(reader, operands.output, |slot, tokens| {
                let by_head = |rows: Rows| -> Result<Tensor> {
                    Ok(reader.tensor(rows, &tokens.rows)?.reshape((tokens.rows.len(), (), head_dim))?)
                };
                let rotation = Rotation::new(&kv.rope, &tokens.positions)?;
                let rotated = |rows: Rows, norm_weight| {
                    let mut heads = by_head(rows)?;
                    if has_qk_norm {
                        heads = round_to_bf16(&reference::rms_norm(
                            &heads,
                            &reader.vector(norm_weight, head_dim)?,
                            EPSILON,
                        )?)?;
                    }
                    round_to_bf16(&rotation.rotate_halves(&heads)?)
                };
                let queries = rotated(operands.queries, operands.qk_norm[0])?;
                let new_keys = rotated(operands.keys, operands.qk_norm[1])?;
                let sinks = reader.vector(operands.sinks, heads)?.reshape((1, heads, 1))?;
                let new_values = by_head(operands.values)?;
                let output = by_head(operands.output)?;

                let group_size = heads / kv_heads;
                let mut worst = 0f32;
                for kv_head in sampled_rows(kv_heads, 3) {
                    let keys = kv.read_plane(reader, slot, 2 * kv_head)?;
                    let values = kv.read_plane(reader, slot, 2 * kv_head + 1)?;
                    for (plane, cached, new) in [(planes[0], &keys, &new_keys), (planes[1], &values, &new_values)] {
                        let stored_error = |stored: &[f32], exact: &[f32]| plane.error(stored, exact);
                        let error = worst_row_error(&tokens.select(cached)?, &new.i((.., kv_head))?, stored_error)?;
                        worst = worst.max(error);
                    }
                    let sampled =
                        Vec::from_iter(sampled_rows(group_size, 3).iter().map(|at| kv_head * group_size + at));
                    let queries = select_heads(&queries, &sampled)?;
                    let sinks = has_sinks.then(|| select_heads(&sinks, &sampled)).transpose()?;
                    let qkv = [&queries, &keys.unsqueeze(1)?, &values.unsqueeze(1)?];
                    let expected = reference::windowed_gqa(qkv, &tokens.positions, scale, window, sinks.as_ref())?;
                    worst = worst.max(worst_row_error(&select_heads(&output, &sampled)?, &expected, row_error)?);
                }
                Ok(worst)
            })
        }))
    }
}

/// Fills an operation's columns, which go unread: the launches take their operands apart from it.
pub(super) const UNUSED: Columns = Columns { buffer: octavo_ops::BufferId(0), first: 0, width: 0 };

/// The kernels hold rotated heads and `kv_b_proj` in bf16.
pub(super) fn round_to_bf16(values: &Tensor) -> Result<Tensor> {
    Ok(values.to_dtype(DType::BF16)?.to_dtype(DType::F32)?)
}

/// Some heads of `[tokens, heads, head_dim]`.
pub(super) fn select_heads(by_head: &Tensor, heads: &[usize]) -> Result<Tensor> {
    let indices = Tensor::from_iter(heads.iter().map(|&head| head as u32), &Device::Cpu)?;
    Ok(by_head.contiguous()?.index_select(&indices, 1)?)
}

/// How many pairs there are of a query and a key that it sees.
pub(super) fn pairs(sequences: &[SequenceShape], window: Option<usize>) -> usize {
    let contexts = sequences.iter().flat_map(|sequence| sequence.start + 1..=sequence.start + sequence.tokens);
    contexts.map(|context| context.min(window.unwrap_or(context))).sum()
}
