//! Attention, from the projections' rows to the output's: RoPE, the append to the paged KV cache, and a step's decode
//! rows and prefill chunks. `plane.cuh` and `kv_cache.cuh` in `kernels/attention` describe the KV cache.

mod batched_gemms;
mod compressed;
pub(crate) mod context_parallel;
mod decode;
mod indexer;
mod invariant;
mod job_lists;
mod params;
mod prefill;
mod schedule;
mod sparse;

use octavo_ops::{Gqa, KvCacheId, Mla, Op};
use octavo_resolver::{AttentionBackend, AttentionProblem, AttentionShape, Card, DecodeConfig, Plan};
use serde::{Deserialize, Serialize};

pub(crate) use self::compressed::CompressedLayer;
use self::decode::SplitSchedule;
pub(crate) use self::schedule::Pairing;
pub(crate) use self::sparse::IndexerOperands;
use crate::driver::{Kernel, Memory, Ptr};
use crate::error::Result;
use crate::ops::batch::{Batch, KvCache, groups};
use crate::ops::queue::Queue;
use crate::ops::tensor::{Rows, Weight};

// The sizes that MLA's kernels are written for. Decode also takes other sizes of a head's keys and values.
pub(crate) const KV_LORA_RANK: usize = AttentionShape::MLA_DIMS[0];
pub(crate) const QK_ROPE_HEAD_DIM: usize = AttentionShape::MLA_DIMS[2];
pub(crate) const QK_NOPE_HEAD_DIM: usize = AttentionShape::MLA_DIMS[1];
pub(crate) const V_HEAD_DIM: usize = AttentionShape::MLA_DIMS[3];
pub(crate) const INDEX_HEAD_DIM: usize = AttentionShape::INDEX_HEAD_DIM;
/// An indexer's keys stay bf16 beside an FP8 KV cache, whose rounding would change too much of the selection.
pub(crate) const INDEX_TOKEN_BYTES: usize = plane_bytes(INDEX_HEAD_DIM, 1);

#[derive(Clone, Copy, Debug)]
pub(crate) struct GqaOperands {
    pub(crate) queries: Rows,
    pub(crate) keys: Rows,
    pub(crate) values: Rows,
    pub(crate) output: Rows,
    pub(crate) cache: KvCache,
    /// The weights of the queries' and the keys' norms, `float [head_dim]`, if the operation has them.
    pub(crate) qk_norm: [Ptr; 2],
    /// `float [heads]`, likewise.
    pub(crate) sinks: Ptr,
}

impl GqaOperands {
    /// Queues the operation's norm of each head, if it has one, and gives the operands that follow from it.
    fn normed(self, queue: &mut Queue, tokens: usize, op: &Gqa) -> Self {
        const THREADS: usize = 128;
        let Some(norm) = op.qk_norm else { return self };
        let (query_width, key_width) = (self.queries.width, self.keys.width);
        let normed = queue.scratch_rows(tokens, query_width + key_width);
        let kernel = Kernel::new("attention/qk_norm.cu").with("HEADS", op.heads).with("KV_HEADS", op.kv_heads);
        let launch =
            kernel.with("HEAD_DIM", op.head_dim).launch([tokens, normed.width.div_ceil(8 * THREADS), 1], THREADS);
        let launch = launch.value(self.queries.strided()).value(self.keys.strided());
        queue.push(launch.ptr(self.qk_norm[0]).ptr(self.qk_norm[1]).float(norm.epsilon).value(normed.strided()));
        Self { queries: normed.columns(0, query_width), keys: normed.columns(query_width, key_width), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct MlaOperands {
    pub(crate) queries: Rows,
    pub(crate) latent: Rows,
    pub(crate) output: Rows,
    /// `float [KV_LORA_RANK]`.
    pub(crate) latent_norm: Ptr,
    pub(crate) up_projection: MlaUpProjection,
    pub(crate) cache: KvCache,
    pub(crate) indexer: Option<IndexerOperands>,
    /// For sparse attention, `int [tokens, top_k]`: the rows of the KV cache that the latest indexer has selected.
    pub(crate) selected: Ptr,
}

impl MlaOperands {
    fn skip(self, rows: usize) -> Self {
        let [queries, latent, output] = [self.queries, self.latent, self.output].map(|all| all.skip(rows));
        Self { queries, latent, output, ..self }
    }
}

/// A kernel that meets `kv_b_proj`.
fn with_head_dims(kernel: Kernel, op: &Mla) -> Kernel {
    kernel.with("QK_NOPE_HEAD_DIM", op.qk_nope_head_dim).with("V_HEAD_DIM", op.v_head_dim)
}

/// MLA's `kv_b_proj`, dequantised to bf16.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlaUpProjection {
    /// `[heads, QK_NOPE_HEAD_DIM + V_HEAD_DIM, KV_LORA_RANK]`: each head's W_UK and W_UV.
    kv_b_proj: Ptr,
    /// `[heads, KV_LORA_RANK, QK_NOPE_HEAD_DIM]`: each head's W_UK transposed, which decode absorbs into its queries.
    w_uk_t: Ptr,
}

impl MlaUpProjection {
    /// The launch that this queues must have ended before a step starts.
    pub(crate) fn new(queue: &mut Queue, memory: &mut Memory, op: &Mla, weight: Weight) -> Result<Self> {
        let rows = op.heads * (op.qk_nope_head_dim + op.v_head_dim);
        let kv_b_proj = memory.allocate(rows * KV_LORA_RANK * size_of::<u16>())?;
        let w_uk_t = memory.allocate(op.heads * KV_LORA_RANK * op.qk_nope_head_dim * size_of::<u16>())?;
        let kernel = Kernel::new("attention/mla_dequantise_kv_b.cu").with("FORMAT", weight.format_code());
        let launch = with_head_dims(kernel, op).launch([rows, 1, 1], KV_LORA_RANK).in_order();
        queue.push(launch.ptr(weight.values).ptr(weight.scales).ptr(kv_b_proj).ptr(w_uk_t));
        Ok(Self { kv_b_proj, w_uk_t })
    }
}

/// The plan's choices for one attention in one step. The checks make others too.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AttentionConfig {
    /// Hopper's kernels, on WGMMA, in place of the portable ones.
    pub(crate) hopper: bool,
    pub(crate) decodes_by_tma: bool,
    pub(crate) prefills_on_tcgen05: bool,
    pub(crate) batch_invariant: bool,
    pub(crate) fp8_kv_cache: bool,
    pub(crate) decode: DecodeConfig,
    /// The most neighbouring decode rows of one sequence that read their context together.
    pub(crate) fold_rows: usize,
    /// MLA's decode rows meet `kv_b_proj` in the kernels for many rows.
    pub(crate) batches_gemms: bool,
    /// A prefill splits its longest tile's keys into at least this many parts, and into more if SMs would be idle.
    pub(crate) min_key_parts: usize,
    /// Only Hopper's prefill pairs its jobs.
    pub(crate) pairing: Pairing,
    /// The most scratch memory for one context chunk's expanded keys and values or, under batch invariance, for the
    /// partial results of the rows that run together.
    pub(crate) scratch_limit: usize,
}

impl AttentionConfig {
    /// A card's best kernels, with `decode` still to be chosen.
    pub(crate) fn best(card: &Card) -> Self {
        Self {
            hopper: AttentionBackend::best(card) == AttentionBackend::Hopper,
            decodes_by_tma: card.has_tma(),
            prefills_on_tcgen05: card.has_tensor_memory(),
            batch_invariant: false,
            fp8_kv_cache: false,
            decode: DecodeConfig::default(),
            fold_rows: 1,
            batches_gemms: false,
            min_key_parts: 1,
            pairing: Pairing::WhereItPays,
            scratch_limit: 256 << 20,
        }
    }

    /// With what every card has.
    pub(crate) fn portable(self) -> Self {
        Self { hopper: false, decodes_by_tma: false, prefills_on_tcgen05: false, batches_gemms: false, ..self }
    }

    /// For a step of `decode_rows`, of which one sequence has at most `longest_run`.
    pub(crate) fn of(plan: &Plan, shape: AttentionShape, decode_rows: usize, longest_run: usize) -> Self {
        let planned = plan.attention(shape);
        let config = Self {
            hopper: planned.problem.backend == AttentionBackend::Hopper,
            decodes_by_tma: planned.decodes_by_tma,
            prefills_on_tcgen05: planned.prefills_on_tcgen05,
            batch_invariant: plan.batch_invariant,
            fp8_kv_cache: plan.fp8_kv_cache,
            decode: planned.decode_config(decode_rows),
            ..Self::best(&plan.card)
        };
        config.folding(&planned.problem, longest_run).batching(shape, decode_rows)
    }

    /// Batches MLA's GEMMs if there are rows enough. Batch invariance forbids it, as those kernels round differently.
    pub(crate) fn batching(self, shape: AttentionShape, decode_rows: usize) -> Self {
        let suits = self.hopper && !self.batch_invariant && batched_gemms::suit(shape, decode_rows);
        Self { batches_gemms: self.batches_gemms || suits, ..self }
    }

    /// Folds runs of rows where the kernels can. Batch invariance forbids it, as a fold is split by its last row.
    pub(crate) fn folding(self, problem: &AttentionProblem, longest_run: usize) -> Self {
        match longest_run.min(problem.max_fold_rows()) {
            fold_rows @ 2.. if !self.batch_invariant => Self { fold_rows, decode: problem.folded(self.decode), ..self },
            _ => self,
        }
    }

    /// Whether the indexer rounds a chunk's queries and keys to INT8. Decode rows never do, so batch invariance forbids it.
    pub(crate) fn scores_prompts_in_int8(self) -> bool {
        self.hopper && !self.batch_invariant
    }

    /// An attention's KV cache, and the bytes that a token takes there. None where pages are packed.
    pub(crate) fn token_bytes(plan: &Plan, op: &Op) -> Option<(KvCacheId, usize)> {
        let config = Self::of(plan, AttentionShape::of(op)?, 0, 1);
        match op {
            Op::Gqa(op) => Some((op.cache, config.cached_bytes(2 * op.kv_heads * op.head_dim, 1))),
            Op::Mla(op) => Some((op.cache, config.mla_cached_bytes(1))),
            _ => None,
        }
    }

    /// The bytes that `tokens` rows of keys, values or latents take in the KV cache.
    fn cached_bytes(self, width: usize, tokens: usize) -> usize {
        if self.fp8_kv_cache { width * tokens } else { plane_bytes(width, tokens) }
    }

    /// The bytes that `tokens` latents and their RoPE keys take in the KV cache.
    fn mla_cached_bytes(self, tokens: usize) -> usize {
        self.cached_bytes(KV_LORA_RANK, tokens) + plane_bytes(QK_ROPE_HEAD_DIM, tokens)
    }

    /// The bytes of a bf16 copy of an FP8 KV cache's rows. A bf16 cache needs no copy.
    fn widened_bytes(self, width: usize, tokens: usize) -> usize {
        if self.fp8_kv_cache { plane_bytes(width, tokens) } else { 0 }
    }

    /// Specialises a kernel that reads or writes the KV cache.
    fn on_kv_cache(self, kernel: Kernel) -> Kernel {
        kernel.flag("FP8_KV_CACHE", self.fp8_kv_cache)
    }

    pub(crate) fn gqa(self, queue: &mut Queue, batch: &Batch, op: &Gqa, operands: GqaOperands) {
        let operands = operands.normed(queue, batch.tokens, op);
        if self.batch_invariant {
            return invariant::gqa(queue, self, batch, op, operands);
        }
        if batch.decodes > 0 {
            queue.scope(|queue| decode::gqa(queue, self, SplitSchedule::Even, batch, op, operands));
        }
        if !batch.chunks.is_empty() {
            queue.scope(|queue| prefill::gqa(queue, self, batch, op, operands));
        }
    }

    pub(crate) fn mla(self, queue: &mut Queue, batch: &Batch, op: &Mla, operands: MlaOperands) {
        if let Some(sparse) = op.sparse {
            return sparse::mla(queue, self, batch, (op, sparse), operands);
        }
        if self.batch_invariant {
            return invariant::mla(queue, self, batch, op, operands);
        }
        if batch.decodes > 0 {
            queue.scope(|queue| decode::mla(queue, self, SplitSchedule::Even, batch, op, operands));
        }
        if !batch.chunks.is_empty() {
            queue.scope(|queue| prefill::mla(queue, self, batch, op, operands));
        }
    }

    /// As much of [`Self::mla`] as fills the KV cache.
    pub(crate) fn mla_store_kv(self, queue: &mut Queue, batch: &Batch, op: &Mla, operands: MlaOperands) {
        if let Some(indexer) = operands.indexer {
            indexer.store_keys(queue, batch);
        }
        if self.batch_invariant || !AttentionShape::can_expand(op) {
            for rows in groups(0..batch.tokens, sparse::MOST_ROWS) {
                let operands = operands.skip(rows.start);
                queue.scope(|queue| decode::mla_absorb(queue, self, &batch.as_decodes(rows), op, operands));
            }
            return;
        }
        if batch.decodes > 0 {
            queue.scope(|queue| decode::mla_absorb(queue, self, batch, op, operands));
        }
        if !batch.chunks.is_empty() {
            prefill::mla_store_kv(queue, self, batch, op, operands);
        }
    }
}

/// The bytes of `tokens` rows of `width` bf16 values.
const fn plane_bytes(width: usize, tokens: usize) -> usize {
    width * tokens * size_of::<u16>()
}
