//! Starts this node's ranks on its GPUs, and describes their plan for `/metrics`.

use anyhow::Result;
use octavo_cuda::{GpuExecutor, GpuRanks, Placement};
use octavo_protocol::Executor;
use octavo_resolver::{Fault, GemmPlan, Plan};
use octavo_server::{Fallback, KernelChoice};

use super::ranks::Ranks;
use super::setup::Setup;
use crate::flags::{Device, Sizes};

pub(super) fn start(setup: &Setup, ranks: Ranks, sizes: Sizes) -> Result<Box<dyn Executor>> {
    let args = &setup.args;
    let settings = args.capacity.gpu_settings(sizes, args.device.cards.first());
    if setup.layout().ranks > 1 {
        let placement = Placement {
            devices: args.device.cards.for_ranks(ranks.len()),
            nodes: setup.cluster.node_group(),
            custom_all_reduce: !args.comm.disable_custom_all_reduce,
            // So that the kernel can say what it missed before the step's own deadline passes.
            peer_wait: args.engine.step_deadline(Device::Gpu) / 2,
        };
        let executor = GpuRanks::start(ranks, &placement, &settings, &setup.plan_options)?;
        setup.plan_metrics.get_or_init(|| for_metrics(executor.plan()));
        return Ok(Box::new(executor));
    }
    let (program, weights) = &ranks[0];
    let executor = GpuExecutor::start(program, weights, &settings, &setup.plan_options)?;
    setup.plan_metrics.get_or_init(|| for_metrics(executor.plan()));
    Ok(Box::new(executor))
}

fn for_metrics(plan: &Plan) -> (Vec<KernelChoice>, Vec<Fallback>) {
    let fallback = |fault: &Fault| Fallback { kernel: fault.family.to_string(), reason: fault.reason.clone() };
    (plan.gemms.iter().flat_map(kernel_choices).collect(), plan.faults.iter().map(fallback).collect())
}

fn kernel_choices(planned: &GemmPlan) -> impl Iterator<Item = KernelChoice> {
    planned.backends().map(|(max_tokens, backend)| KernelChoice {
        operation: planned.problem.to_string(),
        kernel: backend.to_string(),
        max_tokens,
    })
}
