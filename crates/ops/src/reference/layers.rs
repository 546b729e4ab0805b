//! Linear layers, norms, SwiGLU and softmax. Activations are `[tokens, width]`.

use candle_core::{D, Result, Tensor};

use crate::op::Glu;

/// `input · weightᵀ`, where `weight` is `[outputs, inputs]` as in a checkpoint.
pub fn linear(input: &Tensor, weight: &Tensor) -> Result<Tensor> {
    input.matmul(&weight.t()?)
}

/// `input / sqrt(mean(input²) + epsilon) * weight`.
pub fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor> {
    unweighted_rms_norm(input, epsilon)?.broadcast_mul(weight)
}

pub fn unweighted_rms_norm(input: &Tensor, epsilon: f32) -> Result<Tensor> {
    let mean_square = input.sqr()?.mean_keepdim(D::Minus1)?;
    input.broadcast_mul(&(mean_square + f64::from(epsilon))?.sqrt()?.recip()?)
}

/// The RMSNorm of `input` less its mean, plus `bias`.
pub fn layer_norm(input: &Tensor, weight: &Tensor, bias: &Tensor, epsilon: f32) -> Result<Tensor> {
    rms_norm(&input.broadcast_sub(&input.mean_keepdim(D::Minus1)?)?, weight, epsilon)?.broadcast_add(bias)
}

/// `silu(gate) * up`, where each row of `gate_up` is the gate and then the up projection.
pub fn swiglu(gate_up: &Tensor) -> Result<Tensor> {
    let (gate, up) = split(gate_up, gate_up.dim(D::Minus1)? / 2)?;
    gate.silu()? * up
}

/// As [`swiglu`], for any kind of gate.
pub fn glu(kind: Glu, gate_up: &Tensor) -> Result<Tensor> {
    if kind == Glu::Swiglu {
        return swiglu(gate_up);
    }
    let (gate, up) = split(gate_up, gate_up.dim(D::Minus1)? / 2)?;
    let [limit, alpha, shift] = kind.constants();
    let gate = gate.minimum(limit)?;
    sigmoid(&(&gate * f64::from(alpha))?)? * gate * (up.clamp(-limit, limit)? + f64::from(shift))?
}

pub(super) fn sigmoid(input: &Tensor) -> Result<Tensor> {
    (input.neg()?.exp()? + 1.0)?.recip()
}

/// A dense MLP, or one expert.
pub fn mlp(input: &Tensor, gate_up: &Tensor, down: &Tensor) -> Result<Tensor> {
    linear(&swiglu(&linear(input, gate_up)?)?, down)
}

/// Along the last dimension.
pub(super) fn softmax(scores: &Tensor) -> Result<Tensor> {
    let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
    weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)
}

/// The first `width` elements of the last dimension, and the rest.
pub(super) fn split(tensor: &Tensor, width: usize) -> Result<(Tensor, Tensor)> {
    let rest = tensor.dim(D::Minus1)? - width;
    Ok((tensor.narrow(D::Minus1, 0, width)?, tensor.narrow(D::Minus1, width, rest)?))
}
