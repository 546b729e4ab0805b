//! Linear layers, norms, SwiGLU and softmax. Activations are `[tokens, width]`.

use candle_core::{D, Result, Tensor};

use crate::op::Glu;

/// `input · weightᵀ`, where `weight` is `[outputs, inputs]` as in a checkpoint.
pub fn linear(input: &Tensor, weight: &Tensor) -> Result<Tensor> {
    input.matmul(&weight.t()?)
}

/// `input / sqrt(mean(input²) + epsilon) * weight`.
pub fn rms_norm(input: &Tensor, weight: &Tensor, epsilon: f32) -> Result<Tensor> {
    let mean_square = input.sqr()?.mean_keepdim(D::Minus1)?;
    let scale = (mean_square + f64::from(epsilon))?.sqrt()?.recip()?;
    input.broadcast_mul(&scale)?.broadcast_mul(weight)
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

/// As [`swiglu`], for either kind of gate.
pub fn glu(kind: Glu, gate_up: &Tensor) -> Result<Tensor> {
    if kind == Glu::Swiglu {
        return swiglu(gate_up);
    }
    let (gate, up) = split(gate_up, gate_up.dim(D::Minus1)? / 2)?;
    let gate = gate.minimum(Glu::OAI_LIMIT)?;
    let up = up.clamp(-Glu::OAI_LIMIT, Glu::OAI_LIMIT)?;
    let sigmoid = ((&gate * f64::from(-Glu::OAI_ALPHA))?.exp()? + 1.0)?.recip()?;
    gate * sigmoid * (up + 1.0)?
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
