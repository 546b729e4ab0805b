//! Slow, obvious twins of the devices' kernels, on f32 slices. Every fast path is checked against these.

mod layers;
mod numbers;
mod routing;
mod sampling;

pub use layers::{attend, dot, rms_norm, rotate_halves, rotate_pairs, swiglu};
pub use numbers::{
    E4M3_MAX, decode_e4m3, dequantise_row, encode_e4m3, round_bf16, round_to_fp8, round_to_fp8_in_groups,
};
pub use routing::route;
pub use sampling::{History, gumbel, logprobs, noise_bits, sample};
