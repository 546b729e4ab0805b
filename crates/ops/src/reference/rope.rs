//! Rotary position embedding (RoPE), in both of the ways that models pair a head's elements.

use candle_core::{D, Device, Result, Tensor};

use super::layers::split;
use crate::program::Rope;

/// The cosines and sines of some tokens' angles, each `[tokens, 1, pairs]`. All heads and layers share them.
pub struct Rotation {
    pub cos: Tensor,
    pub sin: Tensor,
}

impl Rotation {
    pub fn new(rope: &Rope, positions: &[usize]) -> Result<Self> {
        let positions = Tensor::from_iter(positions.iter().map(|&position| position as f32), &Device::Cpu)?;
        let frequencies = Tensor::new(rope.frequencies.as_slice(), &Device::Cpu)?;
        let angles = positions.unsqueeze(1)?.unsqueeze(2)?.broadcast_mul(&frequencies)?;
        let gain = f64::from(rope.gain);
        Ok(Self { cos: (angles.cos()? * gain)?, sin: (angles.sin()? * gain)? })
    }

    /// Llama's (NeoX) RoPE on `[tokens, heads, head_dim]`: element `i` pairs with `i + pairs`, and any after
    /// those pairs stay as they are.
    pub fn rotate_halves(&self, heads: &Tensor) -> Result<Tensor> {
        let pairs = self.cos.dim(D::Minus1)?;
        let (rotary, unturned) = split(heads, 2 * pairs)?;
        let (x, y) = split(&rotary, pairs)?;
        let [x, y] = self.rotate(&x, &y)?;
        Tensor::cat(&[x, y, unturned], D::Minus1)
    }

    /// DeepSeek's (interleaved) RoPE on `[tokens, heads, head_dim]`: element `2i` pairs with `2i + 1`, and any after
    /// those pairs stay as they are.
    pub fn rotate_pairs(&self, heads: &Tensor) -> Result<Tensor> {
        let (rotary, unturned) = split(heads, 2 * self.cos.dim(D::Minus1)?)?;
        let (tokens, head_count, rotary_dim) = rotary.dims3()?;
        let pairs = rotary.reshape((tokens, head_count, rotary_dim / 2, 2))?;
        let rotated = self.rotate(&pairs.get_on_dim(3, 0)?, &pairs.get_on_dim(3, 1)?)?;
        Tensor::cat(&[Tensor::stack(&rotated, 3)?.reshape(rotary.shape())?, unturned], D::Minus1)
    }

    /// As [`Self::rotate_pairs`], on the last values of each head.
    pub fn rotate_last_pairs(&self, heads: &Tensor) -> Result<Tensor> {
        let (unturned, rotary) = split(heads, heads.dim(D::Minus1)? - 2 * self.cos.dim(D::Minus1)?)?;
        Tensor::cat(&[unturned, self.rotate_pairs(&rotary)?], D::Minus1)?.contiguous()
    }

    pub fn inverse(&self) -> Result<Self> {
        Ok(Self { cos: self.cos.clone(), sin: self.sin.neg()? })
    }

    fn rotate(&self, x: &Tensor, y: &Tensor) -> Result<[Tensor; 2]> {
        let Self { cos, sin } = self;
        Ok([(x.broadcast_mul(cos)? - y.broadcast_mul(sin)?)?, (y.broadcast_mul(cos)? + x.broadcast_mul(sin)?)?])
    }
}
