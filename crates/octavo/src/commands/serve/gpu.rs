//! Starts this node's ranks on its GPUs, and describes their plans for `/metrics`.

use std::path::Path;

use anyhow::Result;
use octavo_cuda::{Placement, Started};
use octavo_model::Model;
use octavo_protocol::Executor;
use octavo_resolver::{Fault, Plan, PlannedKernel, PlannedSetting};
use octavo_server::{Fallback, KernelChoice, PlanMetrics, PlanSetting};
use rlimit::Resource;

use super::ranks::Ranks;
use super::setup::Setup;
use crate::flags::{Device, Sizes};

/// Containers' usual limits on locked memory are far below this, and NVIDIA advises none.
const LEAST_LOCKED_BYTES: u64 = 1 << 30;

/// Refuses this machine, if its config alone shows that the model cannot start here.
pub(super) fn check_machine(setup: &Setup, model: &Model) -> Result<()> {
    let programs = setup.cluster.own_ranks(setup.ranks()).map(|rank| model.program(setup.layout(), rank));
    let programs = programs.collect::<Result<Vec<_>, _>>()?;
    let settings = setup.args.capacity.gpu_settings(setup.sizes(Device::Gpu, model));
    Ok(octavo_cuda::check_machine(&programs, &placement(setup, programs.len()), &settings, &setup.plan_options)?)
}

pub(super) fn has_block_scaled_mmas(setup: &Setup) -> Result<bool> {
    Ok(octavo_cuda::describe_gpu(setup.args.device.cards.first())?.has_tensor_memory())
}

pub(super) fn start(setup: &Setup, ranks: Ranks, sizes: Sizes) -> Result<Box<dyn Executor>> {
    let placement = placement(setup, ranks.len());
    let settings = setup.args.capacity.gpu_settings(sizes);
    if setup.args.comm.nnodes > 1 {
        prepare_for_rdma();
    }
    let Started { executor, plans } = octavo_cuda::start(ranks, &placement, &settings, &setup.plan_options)?;
    setup.plan_metrics.get_or_init(|| for_metrics(&plans));
    Ok(executor)
}

fn placement(setup: &Setup, ranks: usize) -> Placement {
    Placement {
        devices: setup.args.device.cards.for_ranks(ranks),
        nodes: setup.cluster.node_group(),
        // So that the kernel can say what it missed before the step's own deadline passes.
        peer_wait: setup.args.engine.step_deadline(Device::Gpu) / 2,
    }
}

/// RDMA locks the memory that it sends from, and all of a node's ranks share one process's limit on that.
fn prepare_for_rdma() {
    let Ok((_, most)) = Resource::MEMLOCK.get() else { return };
    let _ = Resource::MEMLOCK.set(most, most);
    if !Path::new("/dev/infiniband").exists() {
        tracing::warn!(
            "there is no /dev/infiniband, so NCCL will use TCP between nodes, which is far slower than RDMA"
        );
    } else if most < LEAST_LOCKED_BYTES {
        tracing::warn!("only {most} bytes may be locked, and RDMA may need more; in Docker, pass --ulimit memlock=-1");
    }
}

/// What several plans have in common becomes one series.
fn for_metrics(plans: &[Plan]) -> PlanMetrics {
    let kernel = |PlannedKernel { operation, kernel, max_tokens }| KernelChoice { operation, kernel, max_tokens };
    let setting =
        |PlannedSetting { operation, name, value, max_tokens }| PlanSetting { operation, name, value, max_tokens };
    let fallback = |fault: &Fault| Fallback { kernel: fault.family.to_string(), reason: fault.reason.clone() };
    PlanMetrics {
        kernels: plans.iter().flat_map(Plan::kernels).map(kernel).collect(),
        settings: plans.iter().flat_map(Plan::settings).map(setting).collect(),
        fallbacks: plans.iter().flat_map(|plan| &plan.faults).map(fallback).collect(),
    }
}
