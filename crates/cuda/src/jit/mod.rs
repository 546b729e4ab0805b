//! Compiles the embedded kernels with NVRTC, through a cache on disk. It needs no GPU.

mod cache;
mod compiler;
#[cfg(debug_assertions)]
mod planted_faults;
mod pool;
mod sources;
pub(crate) mod worker;

pub(crate) use compiler::Compiler;
pub(crate) use pool::{COMPILER_ROLE, CompilePool, run_compiler};
#[cfg(test)]
pub(crate) use sources::kernel_files;
