//! The plain reference, which every fast kernel is checked against.
//!
//! The layers are written on candle's tensors, in f32 and as the papers write them. Routing, sampling and the number
//! formats are on slices, because their ties and their bits are specified exactly.

mod attention;
mod layers;
mod numbers;
mod ranking;
mod rope;
mod routing;
mod sampling;

pub use attention::{gqa, index_scores, mla, select_tokens, windowed_gqa};
pub use layers::{glu, layer_norm, linear, mlp, rms_norm, swiglu};
pub use numbers::{E4M3_MAX, decode_e4m3, dequantise, encode_e4m3, round_bf16, round_to_fp8, round_to_fp8_in_groups};
pub use rope::Rotation;
pub use routing::route;
pub use sampling::{History, gumbel, logprobs, noise_bits, sample};

#[cfg(test)]
mod tests;
