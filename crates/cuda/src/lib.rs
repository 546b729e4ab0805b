//! An executor that compiles a model for NVIDIA GPUs.
//!
//! Each folder imports only those that come before it here, which `tests/layering.rs` enforces:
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
//!
//! `start` puts them together.

mod driver;
mod error;
mod jit;
mod lower;
mod ops;
mod runtime;
mod start;
#[cfg(test)]
mod tests;
mod tune;
mod verify;

pub use driver::cublaslt_version;
pub use error::Error;
pub use jit::worker::WORKER_COMMAND;
pub use runtime::{Footprint, GpuSettings, Placement, export_group_variables};
pub use start::{Started, check_machine, start};
pub use tune::{AllReduceTiming, Profile, Profiler, Revision, StepShape, Tuned, Tuner, tune_all_reduce};
pub use verify::{CheckOptions, GroupReport, Machine, Outcome, Timing, check_group, check_kernels, time_kernels};

/// The life of a process that was started with [`WORKER_COMMAND`] and then `role`.
pub fn run_worker(role: &str) -> std::io::Result<()> {
    match role {
        jit::COMPILER_ROLE => jit::run_compiler(),
        verify::self_check::CHECKER_ROLE => verify::self_check::run_checker(),
        tune::first_start::STEP_TIMER_ROLE => tune::first_start::run_step_timer(),
        _ => Err(std::io::Error::other(format!("there is no worker called {role:?}"))),
    }
}

/// Zero on a machine with no card. A card that is there but unusable is an error.
pub fn gpu_count() -> Result<usize, Error> {
    driver::Gpu::count()
}

pub fn describe_gpu(device: usize) -> Result<octavo_resolver::Card, Error> {
    Ok(driver::Gpu::open(device)?.card.clone())
}
