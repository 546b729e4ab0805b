//! The start that every node shares: from joining the other nodes to an executor over this node's ranks.

use anyhow::{Result, ensure};
use octavo_model::Weights;
use octavo_ops::Program;
use octavo_protocol::Executor;

use super::files::ModelFiles;
use super::progress::Watched;
use super::setup::Setup;
use super::{agreement, cpu, gpu, validation};
use crate::flags::{Device, Sizes};

/// The program and the weights of each of this node's ranks.
pub(super) type Ranks = Vec<(Program, Watched<Weights>)>;

/// Does everything that comes before the weights.
pub(super) fn prepare(setup: &Setup) -> Result<(Device, ModelFiles)> {
    setup.cluster.join()?;
    let device = setup.args.device.choose()?;
    let problems = validation::device_problems(setup, device);
    ensure!(problems.is_empty(), problems.join("; "));
    validation::check_host_memory(setup)?;
    if device == Device::Gpu {
        validation::check_gpu_count(setup)?;
    }
    Ok((device, ModelFiles::open(setup)?))
}

/// Fetches and opens the weights, once all nodes are known to agree.
pub(super) fn open(setup: &Setup, device: Device, files: &ModelFiles) -> Result<Ranks> {
    let model = &files.model;
    let layout = setup.layout();
    let spans_nodes = setup.args.comm.nnodes > 1;
    tracing::info!("loading {} ({})", setup.args.model(), model.architecture());
    if spans_nodes {
        agreement::on_settings(setup, device, model)?;
    }
    // Starting makes the same checks, but a download can take hours.
    if device == Device::Gpu && files.lacks_weights() {
        gpu::check_machine(setup, model)?;
    }
    files.fetch_weights()?;
    if setup.ranks() > 1 {
        setup.progress.start_watching();
    }
    let scales_blocks = device == Device::Gpu && model.declares_ue8m0() && gpu::has_block_scaled_mmas(setup)?;
    let mut ranks = if scales_blocks { model.load_for_block_scaling(layout)? } else { model.load(layout)? };
    if spans_nodes {
        let (program, weights) = &ranks[0];
        agreement::on_weights(setup, program, weights)?;
    }
    let mut own = Vec::from_iter(ranks.drain(setup.cluster.own_ranks(setup.ranks())));
    Weights::share_reads(own.iter_mut().map(|(_, weights)| weights).collect());
    Ok(own.into_iter().map(|(program, weights)| (program, Watched(weights, setup.progress.clone()))).collect())
}

/// Call it on the thread that will submit the steps.
pub(super) fn start(setup: &Setup, device: Device, ranks: Ranks, sizes: Sizes) -> Result<Box<dyn Executor>> {
    match device {
        Device::Cpu => cpu::start(setup, ranks, sizes),
        Device::Gpu => gpu::start(setup, ranks, sizes),
    }
}
