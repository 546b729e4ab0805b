//! The flags that size a GPU's work.

use octavo_ops::{KvSpec, Mesh, PackedPages, Program};
use octavo_protocol::{Capacity, MAX_DRAFTS};

use crate::error::{Error, Result};
use crate::lower::pausable_layers;
use crate::ops::batch::PAGE_TOKENS;
use crate::ops::comm::MAX_DP_RANKS;

/// Kernels put tokens along grid dimensions that end just past this.
const MAX_STEP_TOKENS: usize = 1 << 15;
/// A layered chunk takes the prefill kernels, which shorter steps may not need at all.
const MIN_PAUSING_STEP_TOKENS: usize = 64;

#[derive(Clone, Debug)]
pub struct GpuSettings {
    pub max_num_seqs: usize,
    /// `--max-num-batched-tokens`.
    pub step_tokens: usize,
    /// `--max-model-len`.
    pub context_tokens: usize,
    /// `num_speculative_tokens`. The program's MTP layer makes the drafts, if it has one.
    pub draft_tokens: usize,
    /// The share of the card's memory that weights, working memory and the KV cache may take together.
    pub memory_utilization: f64,
    /// Outranks `memory_utilization`.
    pub kv_cache_bytes: Option<usize>,
    /// Keeps NCCL's calls out of CUDA graphs, where NCCL warns that several GPUs in one process may deadlock.
    pub enforce_eager: bool,
    /// `--kv-offloading-size`, or zero.
    pub offload_bytes: usize,
}

impl GpuSettings {
    pub(crate) fn uses_graphs(&self, with_nccl: bool) -> bool {
        !(with_nccl && self.enforce_eager)
    }

    /// The capacity, before any KV page has been counted.
    pub(crate) fn capacity(&self, program: &Program) -> Result<Capacity> {
        let Self { max_num_seqs, step_tokens, context_tokens, draft_tokens, .. } = *self;
        let Mesh { dp, tp, dcp, .. } = program.mesh;
        let dispatching_ranks = if dp > 1 { dp * tp } else { 0 };
        let limits = [
            ("--data-parallel-size", dp, 1, (MAX_DP_RANKS / tp).max(1)),
            ("num_speculative_tokens", draft_tokens, 0, MAX_DRAFTS),
            ("--max-num-seqs", max_num_seqs, 1, MAX_STEP_TOKENS),
            ("--max-num-batched-tokens", step_tokens, dispatching_ranks.max(1 + draft_tokens), MAX_STEP_TOKENS),
            ("--max-model-len", context_tokens, 1, 1 << 24),
        ];
        if let Some((name, value, least, most)) = limits.iter().find(|(_, it, least, most)| it < least || it > most) {
            return Err(Error::Setup(format!("{name} is {value}, and on a GPU it must be from {least} to {most}")));
        }
        if dcp > 1 && dcp != tp {
            return Err(Error::Setup(format!("on GPUs, {tp} tensor-parallel ranks cannot divide contexts by {dcp}")));
        }
        Ok(Capacity {
            dp_ranks: dp,
            pages: 0,
            page_tokens: PAGE_TOKENS * dcp,
            host_pages: 0,
            max_num_seqs,
            step_tokens,
            context_tokens,
            vocabulary: program.vocabulary,
            draft_tokens,
            window: KvSpec::of(program).window,
            window_parts: PackedPages::of(program, PAGE_TOKENS).map_or(1, |packed| packed.window_parts),
            pausable_layers: pausable_layers(program).filter(|_| step_tokens >= MIN_PAUSING_STEP_TOKENS),
        })
    }

    /// How much of the KV cache a request takes for its sliding window while it decodes, in tokens.
    pub fn window_tokens(&self, program: &Program) -> Result<usize> {
        let capacity = self.capacity(program)?;
        Ok(capacity.window_reach().map_or(0, |reach| (reach + 1) * capacity.window_parts * PAGE_TOKENS))
    }

    /// The context that will be served with a KV cache of `kv_tokens`; zero if that holds no request.
    pub fn context_tokens_with(&self, program: &Program, kv_tokens: usize) -> Result<usize> {
        let capacity = Capacity { pages: kv_tokens / (PAGE_TOKENS * program.mesh.dcp), ..self.capacity(program)? };
        Ok(capacity.usable().map_or(0, |usable| usable.context_tokens))
    }
}
