//! An [`Executor`](octavo_protocol::Executor) that interprets a model's operations on the CPU.
//!
//! Each rank is a thread (`executor`) that turns steps into passes over the model (`worker`) and runs them
//! (`interpreter`). Activations are candle tensors in f32. The products and attention are our own `kernels`, which
//! read weights in their stored format and sum each output in one order, so a token's result is the same bits in any
//! batch.

mod attention;
mod executor;
mod feed_forward;
mod group;
mod interpreter;
mod kernels;
mod latent;
mod memory;
mod product;
mod rows;
mod sequence;
#[cfg(test)]
mod tests;
mod worker;

pub use executor::{CpuExecutor, CpuSettings};
