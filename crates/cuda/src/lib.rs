//! An executor that compiles a model for NVIDIA GPUs.
//!
//! Kernels are queued as plain data (`launch`, `queue`), so the same code sizes a workspace, lists what to compile,
//! fills a graph and runs a check. Only `driver` calls CUDA.

mod attention;
mod batch;
mod checks;
mod driver;
mod error;
mod executor;
mod group;
mod launch;
mod memory;
mod model;
mod moe;
mod norm;
mod products;
mod queue;
mod sampling;
mod tensor;
mod tune;

pub use checks::self_check::{SELF_CHECK_COMMAND, run_self_check};
pub use checks::{CheckOptions, Machine, Outcome, Timing, check_kernels, time_kernels};
pub use driver::cublaslt_version;
pub use error::Error;
pub use executor::{Footprint, GpuExecutor, GpuRanks, Settings};
pub use group::{GroupReport, Placement, check_group, export_group_variables};
pub use model::{Profile, Profiler, StepShape};
pub use tune::{Tuned, Tuner};

/// Zero on a machine with no card. A card that is there but unusable is an error.
pub fn gpu_count() -> Result<usize, Error> {
    driver::Gpu::count()
}

pub fn describe_gpu(device: usize) -> Result<octavo_resolver::Card, Error> {
    Ok(driver::Gpu::open(device)?.card.clone())
}
