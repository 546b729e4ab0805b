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
mod streams;

pub use attention::{compress, gqa, index_scores, mla, select_tokens, shared_kv_mqa, windowed_gqa};
pub use layers::{glu, layer_norm, linear, mlp, rms_norm, swiglu, unweighted_rms_norm};
pub use numbers::{
    E4M3_MAX, decode_e4m3, dequantise, encode_e4m3, round_bf16, round_to_fp4_pairs, round_to_fp8,
    round_to_fp8_in_groups, round_to_fp8_ue8m0,
};
pub use rope::Rotation;
pub use routing::{hashed_logits, route};
pub use sampling::{History, gumbel, logprobs, noise_bits, sample};
pub use streams::{collapse_streams, mix_streams};

#[cfg(test)]
mod tests;
