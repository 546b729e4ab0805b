//! Starts this node's ranks on the CPU.

use anyhow::Result;
use octavo_cpu::{CpuExecutor, CpuSettings};
use octavo_protocol::Executor;

use super::ranks::Ranks;
use super::setup::Setup;
use crate::flags::{Dtype, Sizes, override_sources};

pub(super) fn start(setup: &Setup, ranks: Ranks, sizes: Sizes) -> Result<Box<dyn Executor>> {
    let args = &setup.args;
    let share = args.capacity.gpu_memory_utilization.map(|_| "--gpu-memory-utilization");
    let all_reduce = args.comm.disable_custom_all_reduce.then_some("--disable-custom-all-reduce");
    for unused in share.into_iter().chain(all_reduce).chain(override_sources(&setup.plan_options)) {
        tracing::warn!("{unused} has no effect on the CPU");
    }
    let Sizes { max_num_seqs, step_tokens, context_tokens, draft_tokens } = sizes;
    let settings = CpuSettings {
        float32: args.device.dtype == Dtype::Float32,
        max_num_seqs,
        step_tokens,
        context_tokens,
        draft_tokens,
        kv_cache_bytes: args.capacity.kv_cache_memory_bytes.map(|bytes| bytes * ranks.len()),
        offload_bytes: args.capacity.offload_bytes,
    };
    Ok(Box::new(CpuExecutor::among(setup.cluster.node_group(), ranks, settings)?))
}
