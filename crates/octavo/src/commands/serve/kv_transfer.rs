//! A prefill or decode server's start: its host pool, and the fingerprint that it compares with the other's.

use anyhow::Result;
use octavo_model::{Layout, Model};
use octavo_ops::{KvCacheId, MatrixId, VectorId, WeightSource};
use octavo_transfer::Fingerprint;
use sha2::{Digest, Sha256};

use super::setup::Setup;
use crate::flags::{Device, Dtype, Findings, ServeArgs};

const DEFAULT_HOST_POOL_GIB: usize = 4;

/// KV passes through the host pool, so there must be one.
pub(super) fn provide_host_pool(args: &mut ServeArgs, findings: &mut Findings) {
    if !args.kv_transfer.is_on() {
        return;
    }
    if args.comm.nnodes > 1 {
        findings.problems.push("--kv-transfer-config is not supported with --nnodes; give each server one node".into());
    } else if args.engine.no_enable_prefix_caching {
        findings.problems.push("--kv-transfer-config fills the prefix cache; drop --no-enable-prefix-caching".into());
    } else if args.capacity.offload_bytes == 0 {
        args.capacity.offload_bytes = DEFAULT_HOST_POOL_GIB << 30;
        findings.notes.push(format!(
            "--kv-transfer-config needs a host pool, so --kv-offloading-size is {DEFAULT_HOST_POOL_GIB}; \
             it should hold all the prompts that are between servers or queued"
        ));
    }
}

/// It describes the model as one rank would hold it, since servers with latent KV may differ in their ranks.
pub(super) fn fingerprint(setup: &Setup, device: Device, model: &Model) -> Result<Fingerprint> {
    let layout = Layout { draft: setup.layout().draft, ..Layout::default() };
    let (program, weights) = model.load(layout)?.remove(0);
    let mut sample = Sha256::new();
    for id in 0..program.vectors.len() {
        weights.vector(VectorId(id))?.iter().for_each(|value| sample.update(value.to_le_bytes()));
    }
    // A merged adapter leaves the norms as they were.
    for (id, matrix) in program.matrices.iter().enumerate() {
        for row in [0, matrix.experts * matrix.rows - 1] {
            let mut bytes = vec![0; matrix.row_bytes()];
            weights.read_rows(MatrixId(id), row..row + 1, &mut bytes)?;
            sample.update(bytes);
        }
    }
    let kv_type = if setup.plan_options.fp8_kv_cache {
        let scales = (0..program.kv_caches.len()).map(|id| weights.kv_scales(KvCacheId(id)));
        format!("fp8 with scales {}", digest_of(&scales.collect::<Result<Vec<_>, _>>()?))
    } else {
        if setup.args.device.dtype == Dtype::Float32 { "float32" } else { "bfloat16" }.into()
    };
    let drafts = match (layout.draft, setup.drafts.tokens) {
        (_, 0) => "no drafts",
        (true, _) => "mtp",
        (false, _) => "drafts by look-up",
    };
    Ok(Fingerprint::new([
        ("--device", if device == Device::Cpu { "cpu" } else { "cuda" }.into()),
        ("kind of --speculative-config", drafts.into()),
        ("model", format!("{} {}", model.architecture(), digest_of(&program))),
        ("weights", shorten(sample)),
        ("type of KV cache", kv_type),
    ]))
}

fn digest_of(value: &impl std::fmt::Debug) -> String {
    shorten(Sha256::new_with_prefix(format!("{value:?}")))
}

fn shorten(hasher: Sha256) -> String {
    format!("{:.16x}", hasher.finalize())
}
