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
mod queue;
mod tensor;

pub use checks::{CheckOptions, Outcome, Timing, check_kernels, time_kernels};
pub use error::Error;
