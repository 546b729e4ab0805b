//! What each back end rounds a GEMM's input to.

use octavo_ops::{Format, Matrix};

use super::cutlass;
use crate::{Backend, Card};

/// The format in which the tensor cores get a GEMM's activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputFormat {
    Bf16,
    /// E4M3, with an f32 scale for each 128.
    Fp8,
    /// The same, with scales that are powers of two.
    Fp8Ue8m0,
    /// The sum of two NVFP4 terms.
    Fp4Pairs,
}

impl InputFormat {
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8 | Self::Fp8Ue8m0)
    }

    /// Whether tcgen05's block-scaled MMAs take it.
    pub fn is_block_scaled(self) -> bool {
        matches!(self, Self::Fp8Ue8m0 | Self::Fp4Pairs)
    }
}

impl Backend {
    /// The input's format for a problem's [first and last matrix](crate::GemmProblem::matrices). An MLP has one for
    /// both of its GEMMs, since the first may round the input of the second.
    pub fn input_format(self, card: &Card, [first, last]: [Matrix; 2]) -> InputFormat {
        let is_microscaled = first.is_microscaled && last.is_microscaled && first.format == last.format;
        let is_block_scaled = is_microscaled && card.has_tensor_memory();
        match (self, first.format) {
            (Self::DeepGemm, Format::Fp8Block | Format::Mxfp4) if is_block_scaled => InputFormat::Fp8Ue8m0,
            (Self::DeepGemm, Format::Nvfp4) if is_block_scaled => InputFormat::Fp4Pairs,
            (Self::DeepGemm, Format::Fp8Block | Format::Fp8Row) | (Self::CublasLt, Format::Fp8Block) => {
                InputFormat::Fp8
            }
            (Self::Cutlass, Format::Fp8Block | Format::Fp8Row) if cutlass::multiplies_in_fp8(card) => InputFormat::Fp8,
            _ => InputFormat::Bf16,
        }
    }
}
