//! An executor that compiles a model for NVIDIA GPUs.
//!
//! Each folder imports only those above it in this list, which `tests/layering.rs` enforces:
//!
//! | Folder | Its job |
//! | --- | --- |
//! | `driver` | Calls CUDA. A launch is plain data here |
//! | `jit` | Compiles `kernels/` with NVRTC, through a cache |
//! | `ops` | Queues each operation's launches |
//! | `lower` | Turns a model's list of operations into those, fusing neighbours |
//! | `runtime` | Runs steps: input batch, CUDA graphs, KV cache, communicator |
//! | `verify` | Checks kernels against the reference |
//! | `tune` | Times kernels, and chooses among them |

mod driver;
mod error;
mod jit;
mod lower;
mod ops;
mod runtime;
#[cfg(test)]
mod tests;
mod tune;
mod verify;

pub use driver::cublaslt_version;
pub use error::Error;
pub use runtime::{Footprint, GpuExecutor, GpuRanks, GpuSettings, Placement, export_group_variables};
pub use tune::{Profile, Profiler, StepShape, Tuned, Tuner};
pub use verify::self_check::{SELF_CHECK_COMMAND, run_self_check};
pub use verify::{CheckOptions, GroupReport, Machine, Outcome, Timing, check_group, check_kernels, time_kernels};

/// Zero on a machine with no card. A card that is there but unusable is an error.
pub fn gpu_count() -> Result<usize, Error> {
    driver::Gpu::count()
}

pub fn describe_gpu(device: usize) -> Result<octavo_resolver::Card, Error> {
    Ok(driver::Gpu::open(device)?.card.clone())
}
