//! Starts this node's ranks on its GPUs, and describes their plans for `/metrics`.

use anyhow::Result;
use octavo_cuda::{Placement, Started};
use octavo_protocol::Executor;
use octavo_resolver::{Fault, Plan, PlannedKernel, PlannedSetting};
use octavo_server::{Fallback, KernelChoice, PlanMetrics, PlanSetting};

use super::ranks::Ranks;
use super::setup::Setup;
use crate::flags::{Device, Sizes};

pub(super) fn start(setup: &Setup, ranks: Ranks, sizes: Sizes) -> Result<Box<dyn Executor>> {
    let args = &setup.args;
    let placement = Placement {
        devices: args.device.cards.for_ranks(ranks.len()),
        nodes: setup.cluster.node_group(),
        // So that the kernel can say what it missed before the step's own deadline passes.
        peer_wait: args.engine.step_deadline(Device::Gpu) / 2,
    };
    let settings = args.capacity.gpu_settings(sizes);
    let Started { executor, plans } = octavo_cuda::start(ranks, &placement, &settings, &setup.plan_options)?;
    setup.plan_metrics.get_or_init(|| for_metrics(&plans));
    Ok(executor)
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
