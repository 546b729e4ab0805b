//! Makes sure that all nodes serve the same model in the same way.

use std::hash::{DefaultHasher, Hasher};

use anyhow::Result;
use octavo_model::Model;
use octavo_ops::{Program, VectorId, WeightSource};

use super::setup::Setup;
use crate::flags::{Device, Dtype};

pub(super) fn on_settings(setup: &Setup, device: Device, model: &Model) -> Result<()> {
    let layout = setup.layout();
    let sizes = setup.sizes(device, model);
    let program = format!("{:?}", model.program(layout, 0)?);
    Ok(setup.cluster.agree(&[
        ("--device", if device == Device::Cpu { "cpu" } else { "cuda" }.into()),
        ("--dtype float32", (setup.args.device.dtype == Dtype::Float32).to_string()),
        ("--tensor-parallel-size", layout.mesh.tp.to_string()),
        ("--data-parallel-size", layout.mesh.dp.to_string()),
        ("--decode-context-parallel-size", layout.mesh.dcp.to_string()),
        ("--enable-expert-parallel", layout.mesh.expert_parallel.to_string()),
        ("num_speculative_tokens", sizes.draft_tokens.to_string()),
        ("model", format!("{} {}", model.architecture(), digest(program.bytes()))),
        ("--max-model-len", sizes.context_tokens.to_string()),
        ("--kv-offloading-size", format!("{} bytes", setup.args.capacity.offload_bytes)),
        ("--tune-seconds", setup.plan_options.tune_limit.as_secs().to_string()),
        ("--max-num-seqs", sizes.max_num_seqs.to_string()),
        ("--max-num-batched-tokens", sizes.step_tokens.to_string()),
    ])?)
}

/// Compares rank 0's vectors, since any two trainings differ in their norms, which are quick to read.
pub(super) fn on_weights(setup: &Setup, program: &Program, weights: &impl WeightSource) -> Result<()> {
    let vectors = (0..program.vectors.len()).map(|id| weights.vector(VectorId(id)));
    let values = vectors.collect::<Result<Vec<_>, _>>()?.into_iter().flatten();
    Ok(setup.cluster.agree(&[("weights", digest(values.flat_map(f32::to_le_bytes)))])?)
}

fn digest(bytes: impl Iterator<Item = u8>) -> String {
    let mut hasher = DefaultHasher::new();
    bytes.for_each(|byte| hasher.write_u8(byte));
    format!("{:016x}", hasher.finish())
}
