//! mHC: the weights with which a residual's streams, `[tokens, streams, hidden]`, are summed and mixed.

use candle_core::{Result, Tensor};

use super::layers::{linear, sigmoid, softmax, unweighted_rms_norm};
use crate::op::HyperConnection;

const STREAMS: usize = HyperConnection::STREAMS;

/// The streams' weighted sum and, unless the operation is the last, its mixing weights: `[tokens, 1 + streams, streams]`,
/// which is `post` and then the rows of `comb`.
pub fn collapse_streams(
    op: &HyperConnection,
    streams: &Tensor,
    [mixer, base, scale]: [&Tensor; 3],
) -> Result<(Tensor, Option<Tensor>)> {
    let epsilon = f64::from(op.epsilon);
    let joined = unweighted_rms_norm(&streams.flatten_from(1)?, op.norm_epsilon)?;
    let mixes = linear(&joined, &mixer.reshape(((), joined.dim(1)?))?)?;
    let logits = |part: usize, count: usize| {
        let scaled = mixes.narrow(1, part * STREAMS, count)?.broadcast_mul(&scale.get(part)?)?;
        scaled.broadcast_add(&base.narrow(0, part * STREAMS, count)?)?.reshape(((), count / STREAMS, STREAMS))
    };
    let sum = (sigmoid(&logits(0, STREAMS)?)? + epsilon)?.matmul(streams)?.squeeze(1)?;
    if op.is_last {
        return Ok((sum, None));
    }
    let post = (sigmoid(&logits(1, STREAMS)?)? * 2.0)?;
    let normalised = |comb: Tensor, along: usize| comb.broadcast_div(&(comb.sum_keepdim(along)? + epsilon)?);
    let mut comb = normalised((softmax(&logits(2, STREAMS * STREAMS)?)? + epsilon)?, 1)?;
    for _ in 1..op.sinkhorn_iterations {
        comb = normalised(normalised(comb, 2)?, 1)?;
    }
    Ok((sum, Some(Tensor::cat(&[post, comb], 1)?.contiguous()?)))
}

/// The new streams, from a `[tokens, hidden]` branch and the weights of [`collapse_streams`].
pub fn mix_streams(streams: &Tensor, branch: &Tensor, weights: &Tensor) -> Result<Tensor> {
    weights.t()?.matmul(&Tensor::cat(&[&branch.unsqueeze(1)?, streams], 1)?.contiguous()?)
}
