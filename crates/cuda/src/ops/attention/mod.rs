//! Attention, from the projections' rows to the output's: rotation, the cache write, and the decode rows and chunks of
//! a step. `plane.cuh` and `kv_cache.cuh` in `kernels/attention` describe the cache.

mod arguments;
mod decode;
mod invariant;
mod prefill;

use octavo_ops::{Gqa, KvCacheId, Mla, Op};
use octavo_resolver::{AttentionBackend, AttentionShape, Card, DecodeConfig, Plan};
use serde::{Deserialize, Serialize};

use self::decode::Cut;
use crate::driver::Kernel;
use crate::driver::Memory;
use crate::driver::Ptr;
use crate::error::Result;
use crate::ops::batch::{Batch, KvCache};
use crate::ops::queue::Queue;
use crate::ops::tensor::{Rows, Weight};

// The sizes that latent attention is written for.
pub(crate) const LATENT: usize = AttentionShape::MLA_DIMS[0];
pub(crate) const ROTARY: usize = AttentionShape::MLA_DIMS[2];
pub(crate) const PLAIN: usize = AttentionShape::MLA_DIMS[1];
pub(crate) const VALUE: usize = AttentionShape::MLA_DIMS[3];

#[derive(Clone, Copy, Debug)]
pub(crate) struct GqaOperands {
    pub(crate) queries: Rows,
    pub(crate) keys: Rows,
    pub(crate) values: Rows,
    pub(crate) output: Rows,
    pub(crate) cache: KvCache,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MlaOperands {
    pub(crate) queries: Rows,
    pub(crate) latent: Rows,
    pub(crate) output: Rows,
    /// `float [LATENT]`.
    pub(crate) latent_norm: Ptr,
    pub(crate) expansion: Expansion,
    pub(crate) cache: KvCache,
}

/// `kv_b_proj` as bf16.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expansion {
    /// `[heads, PLAIN + VALUE, LATENT]`.
    expanders: Ptr,
    /// `[heads, LATENT, PLAIN]`: the transposes of the key rows.
    absorbers: Ptr,
}

impl Expansion {
    /// The launch that this queues must have ended before a step starts.
    pub(crate) fn new(queue: &mut Queue, memory: &mut Memory, op: &Mla, weight: Weight) -> Result<Self> {
        let rows = op.heads * (PLAIN + VALUE);
        let expanders = memory.allocate(rows * LATENT * size_of::<u16>())?;
        let absorbers = memory.allocate(op.heads * LATENT * PLAIN * size_of::<u16>())?;
        let kernel = Kernel::new("attention/mla_dequantise_kv_b.cu").with("FORMAT", weight.format_code());
        let launch = kernel.launch([rows, 1, 1], LATENT).in_order();
        queue.push(launch.ptr(weight.values).ptr(weight.scales).ptr(expanders).ptr(absorbers));
        Ok(Self { expanders, absorbers })
    }
}

/// The plan's choices for one attention in one step. The checks make others too.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Method {
    /// TMA and WGMMA, in place of the portable kernels.
    pub(crate) hopper: bool,
    pub(crate) batch_invariant: bool,
    pub(crate) fp8_kv_cache: bool,
    pub(crate) decode: DecodeConfig,
    /// The most scratch memory for one round's expanded keys and values, or for its rows' parts.
    pub(crate) round_bytes: usize,
}

impl Method {
    /// A card's best kernels, with `decode` still to be chosen.
    pub(crate) fn best(card: &Card) -> Self {
        Self {
            hopper: AttentionBackend::best(card) == AttentionBackend::Hopper,
            batch_invariant: false,
            fp8_kv_cache: false,
            decode: DecodeConfig::default(),
            round_bytes: 256 << 20,
        }
    }

    pub(crate) fn of(plan: &Plan, shape: AttentionShape, decode_rows: usize) -> Self {
        let planned = plan.attention(shape);
        Self {
            hopper: planned.problem.backend == AttentionBackend::Hopper,
            batch_invariant: plan.batch_invariant,
            fp8_kv_cache: plan.fp8_kv_cache,
            decode: planned.decode_config(decode_rows),
            ..Self::best(&plan.card)
        }
    }

    /// An attention's KV cache, and the bytes that a token takes there.
    pub(crate) fn token_bytes(plan: &Plan, op: &Op) -> Option<(KvCacheId, usize)> {
        let method = Self::of(plan, AttentionShape::of(op)?, 0);
        match op {
            Op::Gqa(op) => Some((op.cache, method.cached_bytes(2 * op.kv_heads * op.head_dim, 1))),
            Op::Mla(op) => Some((op.cache, method.latent_bytes(1))),
            Op::Embed(_) | Op::AddNorm(_) | Op::Norm(_) | Op::Linear(_) | Op::Mlp(_) | Op::Experts(_) => None,
        }
    }

    /// Of `tokens` rows of keys, values or latents.
    fn cached_bytes(self, width: usize, tokens: usize) -> usize {
        if self.fp8_kv_cache { width * tokens } else { plane_bytes(width, tokens) }
    }

    /// With their rotated keys.
    fn latent_bytes(self, tokens: usize) -> usize {
        self.cached_bytes(LATENT, tokens) + plane_bytes(ROTARY, tokens)
    }

    /// The shared memory in which a decode kernel widens a tile.
    fn widened_bytes(self, width: usize, tokens: usize) -> usize {
        if self.fp8_kv_cache { plane_bytes(width, tokens) } else { 0 }
    }

    /// A kernel that reads or writes the cache.
    fn on_cache(self, kernel: Kernel) -> Kernel {
        kernel.flag("FP8_CACHE", self.fp8_kv_cache)
    }

    pub(crate) fn grouped(self, queue: &mut Queue, batch: &Batch, op: &Gqa, operands: GqaOperands) {
        if self.batch_invariant {
            return invariant::grouped(queue, self, batch, op, operands);
        }
        if batch.decodes > 0 {
            queue.scope(|queue| decode::grouped(queue, self, Cut::Shares, batch, op, operands));
        }
        if !batch.chunks.is_empty() {
            queue.scope(|queue| prefill::grouped(queue, self, batch, op, operands));
        }
    }

    pub(crate) fn latent(self, queue: &mut Queue, batch: &Batch, op: &Mla, operands: MlaOperands) {
        if self.batch_invariant {
            return invariant::latent(queue, self, batch, op, operands);
        }
        if batch.decodes > 0 {
            queue.scope(|queue| decode::latent(queue, self, Cut::Shares, batch, op, operands));
        }
        if !batch.chunks.is_empty() {
            queue.scope(|queue| prefill::latent(queue, self, batch, op, operands));
        }
    }
}

/// Of `tokens` rows of `width` bf16 values.
const fn plane_bytes(width: usize, tokens: usize) -> usize {
    width * tokens * size_of::<u16>()
}
