//! A stand-in CUDA driver that interprets PTX, for tests on machines with no GPU.
//!
//! `api` is the C surface of libcuda and libnvrtc, and `queue` holds submitted work. `ptx` turns a kernel's text into a list of instructions, `isa` gives
//! each its meaning, and `machine` runs them over a grid and watches for what hardware would punish.

mod api;
mod card;
mod error;
mod heap;
mod isa;
mod machine;
mod ptx;
mod queue;
mod tensor_map;
#[cfg(test)]
mod tests;
