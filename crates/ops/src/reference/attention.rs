//! Causal attention of some tokens of one sequence over its context. RoPE has been applied to queries and keys.

use candle_core::{D, Device, Result, Tensor};

use super::layers::{softmax, split};
use super::ranking::top_k;
use crate::op::Mla;

/// Grouped-query attention (GQA): `softmax(scale * Q Kᵀ + mask) V`, where consecutive query heads share a KV head.
///
/// `queries` is `[tokens, heads, head_dim]`, with each token's position in `positions`. `keys` and `values` are
/// `[context, kv_heads, _]`, from position zero on. The result is `[tokens, heads, v_head_dim]`.
pub fn gqa(queries: &Tensor, keys: &Tensor, values: &Tensor, positions: &[usize], scale: f32) -> Result<Tensor> {
    windowed_gqa([queries, keys, values], positions, scale, None, None)
}

/// As [`gqa`], where each token may see only a `window` that ends with itself, and each head may have one of `sinks`.
pub fn windowed_gqa(
    [queries, keys, values]: [&Tensor; 3],
    positions: &[usize],
    scale: f32,
    window: Option<usize>,
    sinks: Option<&Tensor>,
) -> Result<Tensor> {
    let (tokens, heads, head_dim) = queries.dims3()?;
    let (context, kv_heads, v_head_dim) = values.dims3()?;
    // The queries that share a KV head are the rows of one GEMM, so keys and values need no copy for each head.
    let queries = queries.transpose(0, 1)?.reshape((kv_heads, (), head_dim))?;
    let scores = (queries.matmul(&keys.permute((1, 2, 0))?)? * f64::from(scale))?;
    let mask = causal_mask(positions, context, window.unwrap_or(context))?;
    let mut logits = scores.reshape((heads, tokens, context))?.broadcast_add(&mask)?;
    if let Some(sinks) = sinks {
        let sinks = sinks.reshape((heads, 1, 1))?.broadcast_as((heads, tokens, 1))?.contiguous()?;
        logits = Tensor::cat(&[logits, sinks], D::Minus1)?;
    }
    let weights = softmax(&logits)?.narrow(D::Minus1, 0, context)?.reshape((kv_heads, (), context))?;
    weights.matmul(&values.transpose(0, 1)?)?.reshape((heads, tokens, v_head_dim))?.transpose(0, 1)
}

/// Multi-head latent attention (MLA) with `kv_b_proj` absorbed, as in section 2.1.2 of the DeepSeek-V2 paper: `W_UK`
/// takes each query into the latent's space, all heads attend over the one latent, and `W_UV` takes the results out.
/// Expanding the context into keys and values gives the same, at a cost too high for a long one.
///
/// `queries` is `[tokens, heads, qk_nope_head_dim + qk_rope_head_dim]`, and `kv_b_proj` holds those heads' rows.
/// `latents` is `[context, kv_lora_rank]` and already normed, and `rope_keys` is `[context, qk_rope_head_dim]`.
/// The result is `[tokens, heads, v_head_dim]`.
pub fn mla(
    op: &Mla,
    queries: &Tensor,
    latents: &Tensor,
    rope_keys: &Tensor,
    kv_b_proj: &Tensor,
    positions: &[usize],
) -> Result<Tensor> {
    let by_head = kv_b_proj.reshape(((), op.qk_nope_head_dim + op.v_head_dim, op.kv_lora_rank))?;
    let w_uk = by_head.narrow(1, 0, op.qk_nope_head_dim)?;
    let w_uv = by_head.narrow(1, op.qk_nope_head_dim, op.v_head_dim)?;
    let each_head = |input: &Tensor, weights: &Tensor| input.transpose(0, 1)?.matmul(weights)?.transpose(0, 1);

    let (q_nope, q_rope) = split(queries, op.qk_nope_head_dim)?;
    let queries = Tensor::cat(&[each_head(&q_nope, &w_uk)?, q_rope], D::Minus1)?;
    let keys = Tensor::cat(&[latents, rope_keys], D::Minus1)?;
    let attended = gqa(&queries, &keys.unsqueeze(1)?, &latents.unsqueeze(1)?, positions, op.softmax_scale)?;
    each_head(&attended, &w_uv.t()?)
}

/// A compressor's entry, before its norm. `pending` has the values and then the gates of each token that the entry is
/// made of, and `position_bias` is `[ratio, _]`.
pub fn compress(pending: &Tensor, position_bias: &Tensor, width: usize) -> Result<Tensor> {
    let (ratio, channels) = position_bias.dims2()?;
    let runs = pending.dim(0)? / ratio;
    let (values, gates) = split(pending, channels)?;
    let gates = (gates + position_bias.repeat((runs, 1))?)?;
    // The last run gives its last channels, and a run before it its first.
    let of_runs = |all: &Tensor| {
        let of_run = |run| all.narrow(0, run * ratio, ratio)?.narrow(1, channels - (runs - run) * width, width);
        Tensor::cat(&(0..runs).map(of_run).collect::<Result<Vec<_>>>()?, 0)?.t()
    };
    (softmax(&of_runs(&gates)?)? * of_runs(&values)?)?.sum(1)
}

/// One token's `[heads, head_dim]` queries over all of some vectors, each of which is both key and value.
pub fn shared_kv_mqa(queries: &Tensor, vectors: &Tensor, scale: f32, sinks: &Tensor) -> Result<Tensor> {
    let (last, vectors) = (vectors.dim(0)? - 1, &vectors.unsqueeze(1)?);
    windowed_gqa([&queries.unsqueeze(0)?, vectors, vectors], &[last], scale, None, Some(sinks))?.squeeze(0)
}

/// The indexer's score of each of `keys`, `[context, head_dim]`, for one token's `queries`, `[heads, head_dim]`.
pub fn index_scores(queries: &Tensor, head_weights: &Tensor, keys: &Tensor) -> Result<Vec<f32>> {
    head_weights.unsqueeze(0)?.matmul(&queries.matmul(&keys.t()?)?.relu()?)?.squeeze(0)?.to_vec1()
}

/// The positions of the `count` highest scores, in rising order. Ties go to the earlier one.
pub fn select_tokens(scores: &[f32], count: usize) -> Vec<usize> {
    let mut positions = top_k(scores, count);
    positions.sort_unstable();
    positions
}

/// `[tokens, context]`: zero in the window that ends at each token's own position, and -∞ elsewhere.
fn causal_mask(positions: &[usize], context: usize, window: usize) -> Result<Tensor> {
    let row = |&position: &usize| {
        (0..context).map(move |key| if (key..key + window).contains(&position) { 0.0 } else { f32::NEG_INFINITY })
    };
    Tensor::from_iter(positions.iter().flat_map(row), &Device::Cpu)?.reshape((positions.len(), context))
}
