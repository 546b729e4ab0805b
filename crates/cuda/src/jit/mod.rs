//! Compiles the embedded kernels, through a cache on disk. It needs no GPU.

mod compiler;
#[cfg(debug_assertions)]
mod planted_faults;

pub(crate) use compiler::Compiler;
