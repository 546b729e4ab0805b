//! An [`Executor`](octavo_protocol::Executor) that interprets a model's operations on the CPU.
//!
//! Each rank is a thread (`executor`) that turns steps into passes over the model (`worker`) and runs them
//! (`interpreter`). Activations are candle tensors in f32. Routing, sampling and RoPE's angles run through the plain
//! reference. The layers have earned our own `kernels`, which are tested against it. They read weights in their stored
//! format and sum each output in one order, so a token's result is the same bits in any batch.

mod compressed;
mod executor;
mod gemm;
mod group;
mod interpreter;
mod kernels;
mod kv_cache;
mod memory;
mod mla;
mod mlp;
mod moe;
mod offload;
mod rope;
mod rows;
mod slot;
#[cfg(test)]
mod tests;
mod worker;

pub use executor::{CpuExecutor, CpuSettings};
pub use offload::ensure_room_for_host_pools;
