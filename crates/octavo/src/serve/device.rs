//! The choice of device, and all that `serve` knows about each.

use std::time::Duration;

use anyhow::Result;
use octavo_cpu::CpuExecutor;
use octavo_cuda::{GpuExecutor, GpuRanks, Placement};
use octavo_model::Weights;
use octavo_ops::Program;
use octavo_protocol::Executor;
use octavo_resolver::{Fault, GemmPlan, Plan};
use octavo_server::{Fallback, KernelChoice};

use super::args::{DeviceArgs, Dtype};
use super::progress::Watched;
use super::setup::Setup;

pub(super) const GPU_MEMORY_UTILIZATION: f64 = 0.92;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum DeviceKind {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Device {
    Cpu,
    Gpu,
}

/// For the flags that the user leaves out.
pub(super) struct Defaults {
    pub(super) max_num_seqs: usize,
    pub(super) step_tokens: usize,
    pub(super) step_timeout_s: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) max_num_seqs: usize,
    pub(super) step_tokens: usize,
    pub(super) context_tokens: usize,
    pub(super) draft_tokens: usize,
    pub(super) step_deadline: Duration,
}

impl Device {
    /// The device, where the flags alone decide it.
    pub(super) fn named(args: &DeviceArgs) -> Option<Self> {
        match args.device {
            DeviceKind::Cpu => Some(Self::Cpu),
            DeviceKind::Cuda => Some(Self::Gpu),
            DeviceKind::Auto => (!args.devices.is_empty()).then_some(Self::Gpu),
        }
    }

    pub(super) fn choose(args: &DeviceArgs) -> Result<Self> {
        match Self::named(args) {
            Some(device) => Ok(device),
            None if octavo_cuda::gpu_count()? > 0 => Ok(Self::Gpu),
            None => Ok(Self::Cpu),
        }
    }

    pub(super) fn defaults(self) -> Defaults {
        match self {
            Self::Cpu => Defaults { max_num_seqs: 16, step_tokens: 512, step_timeout_s: 600 },
            Self::Gpu => Defaults { max_num_seqs: 256, step_tokens: 8192, step_timeout_s: 60 },
        }
    }

    /// The settings that this device cannot honour.
    pub(super) fn problems(self, setup: &Setup) -> Vec<String> {
        let args = &setup.args.device;
        let rules = match self {
            Self::Cpu => vec![
                (!args.devices.is_empty(), "--devices names GPUs, but the device is the CPU"),
                (setup.args.moe.is_forced(), "--moe-backend names GPU kernels, but the device is the CPU"),
                (setup.moe.tuned.is_some(), "--tuned-config names GPU kernels, but the device is the CPU"),
                (setup.moe.fp8_kv_cache, "--kv-cache-dtype fp8 needs a GPU, but the device is the CPU"),
            ],
            Self::Gpu => vec![(args.dtype == Dtype::Float32, "--dtype float32 needs --device cpu")],
        };
        rules.into_iter().filter(|&(broken, _)| broken).map(|(_, problem)| problem.into()).collect()
    }

    /// Starts this node's ranks, on the thread that will submit the steps.
    pub(super) fn start(
        self,
        ranks: Vec<(Program, Watched<Weights>)>,
        sizes: Sizes,
        setup: &Setup,
    ) -> Result<Box<dyn Executor>> {
        let (Sizes { max_num_seqs, step_tokens, context_tokens, draft_tokens, step_deadline }, args) =
            (sizes, &setup.args.device);
        match self {
            Self::Cpu => {
                let share = args.gpu_memory_utilization.map(|_| "--gpu-memory-utilization");
                let all_reduce = args.disable_custom_all_reduce.then_some("--disable-custom-all-reduce");
                for unused in share.into_iter().chain(all_reduce).chain(super::moe::askers(&setup.moe)) {
                    tracing::warn!("{unused} has no effect on the CPU");
                }
                let float32 = args.dtype == Dtype::Float32;
                let kv_cache_bytes = args.kv_cache_memory_bytes.map(|bytes| bytes * ranks.len());
                let settings = octavo_cpu::CpuSettings {
                    float32,
                    max_num_seqs,
                    step_tokens,
                    context_tokens,
                    draft_tokens,
                    kv_cache_bytes,
                };
                Ok(Box::new(CpuExecutor::among(setup.cluster.nodes(), ranks, settings)?))
            }
            Self::Gpu => {
                let settings = octavo_cuda::GpuSettings {
                    device: args.devices.first().copied().unwrap_or(0),
                    max_num_seqs,
                    step_tokens,
                    context_tokens,
                    draft_tokens,
                    memory_utilization: args.gpu_memory_utilization.unwrap_or(GPU_MEMORY_UTILIZATION),
                    kv_cache_bytes: args.kv_cache_memory_bytes,
                };
                if setup.layout().ranks > 1 {
                    let placement = Placement {
                        devices: if args.devices.is_empty() {
                            (0..ranks.len()).collect()
                        } else {
                            args.devices.clone()
                        },
                        nodes: setup.cluster.nodes(),
                        custom_all_reduce: !args.disable_custom_all_reduce,
                        // So that the kernel can say what it missed before the step's own deadline passes.
                        peer_wait: step_deadline / 2,
                    };
                    let executor = GpuRanks::start(ranks, &placement, &settings, &setup.moe)?;
                    setup.kernels.get_or_init(|| for_metrics(executor.plan()));
                    return Ok(Box::new(executor));
                }
                let (program, weights) = &ranks[0];
                let executor = GpuExecutor::start(program, weights, &settings, &setup.moe)?;
                setup.kernels.get_or_init(|| for_metrics(executor.plan()));
                Ok(Box::new(executor))
            }
        }
    }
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
