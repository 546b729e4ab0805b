//! An executor that compiles a model for NVIDIA GPUs.
//!
//! Kernels are queued as plain data (`launch`, `queue`), so the same code sizes a workspace, lists what to compile,
//! fills a graph and runs a check. Only `driver` calls CUDA.
#![allow(dead_code, unused_imports)]

mod batch;
mod checks;
mod driver;
mod error;
mod launch;
mod memory;
mod moe;
mod norm;
mod products;
mod queue;
mod tensor;

pub use checks::{CheckOptions, Machine, Outcome, Timing, check_kernels, time_kernels};
pub use error::Error;

fn knob(name: &str) -> bool {
    static KNOBS: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    KNOBS.get_or_init(|| std::env::var("KNOBS").unwrap_or_default()).split(',').any(|knob| knob == name)
}
