//! Checks the flags against each other, the device and the model. All of it comes before the weights, so that nobody
//! waits for a download that is then refused.

use std::path::Path;

use anyhow::{Result, ensure};
use octavo_checkpoint::Config;
use octavo_model::Model;
use octavo_ops::Format;

use super::kv_events;
use super::setup::Setup;
use crate::flags::{Device, Dtype, Findings, check_mesh, check_mesh_on_gpus, ranks_flag};

const USUAL_GPUS_ON_A_NODE: usize = 8;
const SPREAD_OVER_NODES: &str =
    "run this command on each of several nodes, with --nnodes, --node-rank and --master-addr";

/// The checks that need neither a GPU nor the model.
pub(super) fn check_flags(setup: &Setup, findings: &mut Findings) {
    let args = &setup.args;
    let (ranks, flag) = (setup.ranks(), ranks_flag(setup.layout().mesh));
    findings.keep(setup.server.check().map_err(Into::into));
    findings.keep(kv_events::check(setup));
    findings.keep(args.nodes.check(args.comm.nnodes));
    findings.keep(check_mesh(setup.layout().mesh, args.comm.nnodes));
    if args.device.named() != Some(Device::Cpu) {
        findings.keep(check_mesh_on_gpus(setup.layout().mesh));
    }
    let cards = args.device.cards.devices.len();
    let wanted = cards * args.comm.nnodes;
    if cards != 0 && wanted != ranks {
        let problem = format!("--devices names {cards} cards, so {flag} must be {wanted}, not {ranks}");
        findings.problems.push(problem);
    }
    let here = ranks_on_each_node(setup);
    if here > USUAL_GPUS_ON_A_NODE && cards == 0 && args.device.named() != Some(Device::Cpu) {
        let note = format!("{flag} {ranks} needs {here} GPUs on one node; otherwise {SPREAD_OVER_NODES}");
        findings.notes.push(note);
    }
    if args.capacity.enforce_eager {
        findings.notes.push("--enforce-eager has an effect only if NCCL joins the ranks".into());
    }
    if args.capacity.offload_bytes > 0 && args.engine.no_enable_prefix_caching {
        findings.problems.push("--kv-offloading-size extends the prefix cache; drop --no-enable-prefix-caching".into());
    }
    let least = setup.drafts.tokens + 1;
    if args.shape.max_num_batched_tokens.is_some_and(|tokens| tokens < least) {
        let problem = format!("--max-num-batched-tokens must be at least {least}, for a token and its drafts");
        findings.problems.push(problem);
    }
    if let Some(device) = args.device.named() {
        findings.problems.extend(device_problems(setup, device));
    }
}

/// Finds too few GPUs before the download, and not after it. Cards that `--devices` names are checked as they open.
pub(super) fn check_gpu_count(setup: &Setup) -> Result<()> {
    let (needed, found) = (ranks_on_each_node(setup), octavo_cuda::gpu_count()?);
    // With no GPU at all, the driver's own error says more.
    ensure!(
        needed <= found || found == 0 || !setup.args.device.cards.devices.is_empty(),
        "{} {} needs {needed} GPUs on this node, which has {found}; lower it, or {SPREAD_OVER_NODES}",
        ranks_flag(setup.layout().mesh),
        setup.ranks()
    );
    Ok(())
}

/// Pinning more than there is would get the process killed, with no word of why.
pub(super) fn check_host_memory(setup: &Setup) -> Result<()> {
    let bytes = setup.args.capacity.offload_bytes * ranks_on_each_node(setup) / setup.layout().mesh.tp;
    Ok(octavo_cpu::ensure_room_for_host_pools(bytes)?)
}

fn ranks_on_each_node(setup: &Setup) -> usize {
    setup.ranks() / setup.args.comm.nnodes
}

/// The settings that a device cannot honour.
pub(super) fn device_problems(setup: &Setup, device: Device) -> Vec<String> {
    let Setup { args, plan_options, .. } = setup;
    let dp_rank_spans_nodes = (2..args.comm.nnodes).contains(&setup.layout().mesh.dp);
    let rules = match device {
        Device::Cpu => vec![
            (!args.device.cards.devices.is_empty(), "--devices names GPUs, but the device is the CPU"),
            (args.kernels.forces_moe_backend(), "--moe-backend names GPU kernels, but the device is the CPU"),
            (plan_options.tuned.is_some(), "--tuned-config names GPU kernels, but the device is the CPU"),
            (plan_options.fp8_kv_cache, "--kv-cache-dtype fp8 needs a GPU, but the device is the CPU"),
            (dp_rank_spans_nodes, "on the CPU, --nnodes must divide --data-parallel-size"),
        ],
        Device::Gpu => vec![(args.device.dtype == Dtype::Float32, "--dtype float32 needs --device cpu")],
    };
    rules.into_iter().filter(|&(broken, _)| broken).map(|(_, problem)| problem.into()).collect()
}

/// The model, or every way in which its `config.json` contradicts the flags.
pub(super) fn open_model(setup: &Setup, folder: &Path) -> Result<Model, Vec<String>> {
    let args = &setup.args;
    let config = args.hub.config(folder).map_err(|error| vec![error.to_string()])?;
    let is_float16 = is_float16(&config);
    let model = Model::with_config(folder, config).map_err(|error| vec![error.to_string()])?;
    let mut problems = Vec::new();
    match (model.program(setup.layout(), 0), &args.files.quantization) {
        (Err(error), _) => problems.push(error.to_string()),
        (Ok(program), Some(method)) => {
            let (name, is_meant): (_, fn(Format) -> bool) = match method.as_str() {
                "fp8" => ("FP8", Format::is_fp8),
                "mxfp4" => ("MXFP4", |format| format == Format::Mxfp4),
                "modelopt_fp4" => ("NVFP4", |format| format == Format::Nvfp4),
                _ => ("FP8 or four-bit", Format::is_quantised),
            };
            if !program.matrices.iter().any(|matrix| is_meant(matrix.format)) {
                let fix = "drop the flag, or serve one that is";
                problems.push(format!("--quantization {method}: this checkpoint is not {name}; {fix}"));
            }
        }
        _ => {}
    }
    problems.extend(args.capacity.check_context(&model).err().map(|error| error.to_string()));
    if args.device.dtype == Dtype::Float16 && !is_float16 {
        problems.push("--dtype float16 does not match this checkpoint; use auto".into());
    }
    if problems.is_empty() { Ok(model) } else { Err(problems) }
}

fn is_float16(config: &Config) -> bool {
    ["dtype", "torch_dtype"].iter().any(|key| config.required::<String>(key).is_ok_and(|dtype| dtype == "float16"))
}
