//! Views of device memory. They own nothing; `Memory` does.

use std::ops::Range;

use octavo_ops::{Format, Matrix, SCALE_BLOCK};

use crate::driver::Ptr;

/// bf16 activations, a row for each token. Rows start on 16-byte boundaries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rows {
    pub(crate) start: Ptr,
    pub(crate) width: usize,
    /// Between rows, in values.
    pub(crate) stride: usize,
}

impl Rows {
    pub(crate) fn packed(start: Ptr, width: usize) -> Self {
        Self { start, width, stride: width }
    }

    pub(crate) fn columns(self, first: usize, width: usize) -> Self {
        Self { start: self.start.add::<u16>(first), width, ..self }
    }

    pub(crate) fn skip(self, rows: usize) -> Self {
        Self { start: self.start.add::<u16>(rows * self.stride), ..self }
    }

    pub(crate) fn strided(self) -> StridedRows {
        StridedRows { start: self.start, stride: self.stride as u64 }
    }
}

/// [`Rows`] as a kernel takes them.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct StridedRows {
    start: Ptr,
    stride: u64,
}

/// Activations rounded to E4M3, with a scale for each token's 128 columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Fp8Rows {
    /// `[tokens, width]`.
    pub(crate) values: Ptr,
    /// f32 `[width / 128, scale_stride]`: token-minor, so that a tile's scales lie together.
    pub(crate) scales: Ptr,
    pub(crate) width: usize,
    /// The tokens, rounded up to a multiple of four.
    pub(crate) scale_stride: usize,
    /// Whether the scales are powers of two, as block-scaled MMAs need.
    pub(crate) is_ue8m0: bool,
}

impl Fp8Rows {
    pub(crate) fn bytes(tokens: usize, width: usize) -> usize {
        tokens.next_multiple_of(4) * (width + width / SCALE_BLOCK * size_of::<f32>())
    }

    /// Lays out [`Self::bytes`] bytes at `start`.
    pub(crate) fn at(start: Ptr, tokens: usize, width: usize) -> Self {
        let scale_stride = tokens.next_multiple_of(4);
        Self { values: start, scales: start.add_bytes(scale_stride * width), width, scale_stride, is_ue8m0: false }
    }

    pub(crate) fn skip(self, tokens: usize) -> Self {
        Self { values: self.values.add_bytes(tokens * self.width), scales: self.scales.add::<f32>(tokens), ..self }
    }
}

/// A GEMM's input. The producer adds the FP8 copy when it knows that the GEMM wants one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Input {
    pub(crate) tokens: usize,
    pub(crate) rows: Rows,
    pub(crate) fp8: Option<Fp8Rows>,
}

impl Input {
    /// The FP8 copy, if its scales will do. Powers of two do for any GEMM.
    pub(crate) fn fp8_copy(self, needs_ue8m0: bool) -> Option<Fp8Rows> {
        self.fp8.filter(|fp8| fp8.is_ue8m0 || !needs_ue8m0)
    }

    pub(crate) fn part(self, tokens: Range<usize>) -> Self {
        let (rows, fp8) = (self.rows.skip(tokens.start), self.fp8.map(|fp8| fp8.skip(tokens.start)));
        Self { tokens: tokens.len(), rows, fp8 }
    }
}

/// f32 results, a row for each token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Logits {
    pub(crate) start: Ptr,
    /// Between rows, in values: a multiple of four, and at least the weight's rows.
    pub(crate) stride: usize,
}

impl Logits {
    pub(crate) fn skip(self, rows: usize) -> Self {
        Self { start: self.start.add::<f32>(rows * self.stride), ..self }
    }
}

/// A rank's partial sum, left as terms that "add and norm" adds in order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PartialSum {
    pub(crate) rows: Rows,
    /// How many terms each token has.
    pub(crate) terms: usize,
    /// `int [tokens, terms]`: each term's row, or -1 for none. When absent, the row is `token * terms + term`.
    pub(crate) places: Option<Ptr>,
    /// Whether the rows hold the bytes and scales of `kernels/common/int8_rows.cuh` in place of bf16.
    pub(crate) is_int8: bool,
}

impl PartialSum {
    /// The columns that four scales of an INT8 row cover between them.
    pub(crate) const INT8_PIECE: usize = 128;

    pub(crate) fn whole(rows: Rows) -> Self {
        Self { rows, terms: 1, places: None, is_int8: false }
    }

    /// The stride of INT8 rows, in bf16 values. Rows start on lines of cache.
    pub(crate) fn int8_stride(width: usize) -> usize {
        (width / 2 + 4 * width / Self::INT8_PIECE).next_multiple_of(64)
    }
}

/// A matrix on the device: bf16, or quantised as the checkpoint has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Weight {
    pub(crate) matrix: Matrix,
    pub(crate) values: Ptr,
    pub(crate) scales: Ptr,
    pub(crate) bias: Ptr,
}

impl Weight {
    /// The value of `FORMAT` in `kernels/common/formats.cuh`.
    pub(crate) fn format_code(&self) -> usize {
        match self.matrix.format {
            Format::Fp8Block => 0,
            Format::Fp8Row => 1,
            Format::Bf16 => 2,
            Format::Mxfp4 => 3,
            Format::Nvfp4 => 4,
            Format::Int4 => 5,
            Format::F16 | Format::F32 => unreachable!("other formats become bf16 as they load"),
        }
    }
}
