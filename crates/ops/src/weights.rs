//! Weights as one rank holds them: already sharded, stacked and fused.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::program::KvCacheId;

/// The side of the square that shares a block scale, and the width of an activation's scale group.
pub const SCALE_BLOCK: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatrixId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VectorId(pub usize);

/// How a matrix is stored. An FP8 value is its E4M3 byte times its f32 scale.
///
/// A four-bit row is its codes, two to a byte with the earlier in the low half, and then its groups' scales as the
/// checkpoint has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Format {
    /// Scales are `[experts, ceil(rows / 128), ceil(cols / 128)]`.
    Fp8Block,
    /// Per-channel scales, `[experts, rows]`; a per-tensor scale is spread over its rows.
    Fp8Row,
    /// E2M1 codes, and an E8M0 power of two for each 32.
    Mxfp4,
    /// E2M1 codes, and an E4M3 scale for each 16. Each tensor's global scale is spread over its rows, `[experts, rows]`.
    Nvfp4,
    /// Integers that are eight above their values, and a bf16 scale for each 32.
    Int4,
    Bf16,
    F16,
    F32,
}

impl Format {
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8Block | Self::Fp8Row)
    }

    pub fn is_four_bit(self) -> bool {
        self.group_size().is_some()
    }

    pub fn is_quantised(self) -> bool {
        self.is_fp8() || self.is_four_bit()
    }

    /// How many values of a four-bit row share a scale.
    pub fn group_size(self) -> Option<usize> {
        match self {
            Self::Mxfp4 | Self::Int4 => Some(32),
            Self::Nvfp4 => Some(16),
            Self::Fp8Block | Self::Fp8Row | Self::Bf16 | Self::F16 | Self::F32 => None,
        }
    }

    /// The size of `count` values, without their scales.
    pub fn value_bytes(self, count: usize) -> usize {
        match self {
            Self::Mxfp4 | Self::Nvfp4 | Self::Int4 => count / 2,
            Self::Fp8Block | Self::Fp8Row => count,
            Self::Bf16 | Self::F16 => 2 * count,
            Self::F32 => 4 * count,
        }
    }

    /// The size of the group scales of `count` values.
    pub fn group_scale_bytes(self, count: usize) -> usize {
        self.group_size().map_or(0, |size| count / size * if self == Self::Int4 { 2 } else { 1 })
    }
}

/// `[experts, rows, cols]`, row-major. Rows are outputs and columns are inputs. A dense weight is one expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Matrix {
    pub experts: usize,
    pub rows: usize,
    pub cols: usize,
    pub format: Format,
    /// Whether each row's product has an f32 added to it.
    pub has_bias: bool,
    /// Whether a block-scaled MMA may multiply it: its scales are of a type that the MMA takes exactly, and the
    /// checkpoint declares activations that are quantised with such scales.
    pub is_microscaled: bool,
}

impl Matrix {
    /// With no bias, and not microscaled.
    pub const fn new(experts: usize, rows: usize, cols: usize, format: Format) -> Self {
        Self { experts, rows, cols, format, has_bias: false, is_microscaled: false }
    }

    /// Zeros follow a four-bit row's scales, so that a kernel can read those of 256 columns at a time, 16 bytes aligned.
    pub fn row_bytes(&self) -> usize {
        let group_scales = self.format.group_scale_bytes(self.cols.next_multiple_of(256));
        self.format.value_bytes(self.cols) + group_scales.next_multiple_of(16)
    }

    /// The size of the rows, without the f32 scales and the bias.
    pub fn bytes(&self) -> usize {
        self.experts * self.rows * self.row_bytes()
    }

    /// The number of f32 scales.
    pub fn scale_count(&self) -> usize {
        match self.format {
            Format::Fp8Block => self.experts * self.rows.div_ceil(SCALE_BLOCK) * self.cols.div_ceil(SCALE_BLOCK),
            Format::Fp8Row | Format::Nvfp4 => self.experts * self.rows,
            Format::Mxfp4 | Format::Int4 | Format::Bf16 | Format::F16 | Format::F32 => 0,
        }
    }

    pub fn bias_count(&self) -> usize {
        if self.has_bias { self.experts * self.rows } else { 0 }
    }
}

/// One layer's `k_scale` and `v_scale`: an FP8 KV cache holds `E4M3(value / scale)`. MLA's latent takes `key`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvScales {
    pub key: f32,
    pub value: f32,
}

impl KvScales {
    pub const ONE: Self = Self { key: 1.0, value: 1.0 };
}

/// Names the tensor or the file at fault.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct WeightError(pub String);

/// Where a program's weights come from. Devices call it from many threads at once.
pub trait WeightSource: Sync {
    /// Fills `into` with whole rows as stored. Rows are counted through all of the matrix's experts.
    fn read_rows(&self, matrix: MatrixId, rows: Range<usize>, into: &mut [u8]) -> Result<(), WeightError>;

    /// The matrix's [`Matrix::scale_count`] scales.
    fn scales(&self, matrix: MatrixId) -> Result<Vec<f32>, WeightError>;

    /// The [`Matrix::bias_count`] values of the matrix's bias.
    fn bias(&self, matrix: MatrixId) -> Result<Vec<f32>, WeightError>;

    fn vector(&self, vector: VectorId) -> Result<Vec<f32>, WeightError>;

    /// The checkpoint's scales for a KV cache, if it has any. Only a device with an FP8 KV cache asks, so no other
    /// refuses a checkpoint for them.
    fn kv_scales(&self, cache: KvCacheId) -> Result<Option<KvScales>, WeightError>;
}
