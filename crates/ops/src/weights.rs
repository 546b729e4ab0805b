//! Weights as one rank holds them: already sharded, stacked and fused.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::program::KvCacheId;

/// The side of the square that shares a block scale, and the width of an activation's scale group.
pub const SCALE_BLOCK: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VectorId(pub usize);

/// How a matrix is stored. An FP8 value is its E4M3 byte times its f32 scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Format {
    /// Scales are `[experts, ceil(rows / 128), ceil(cols / 128)]`.
    Fp8Block,
    /// Per-channel scales, `[experts, rows]`; a per-tensor scale is spread over its rows.
    Fp8Row,
    Bf16,
    F16,
    F32,
}

impl Format {
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::Fp8Block | Self::Fp8Row)
    }

    pub fn value_bytes(self) -> usize {
        match self {
            Self::Fp8Block | Self::Fp8Row => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

/// `[experts, rows, cols]`, row-major. Rows are outputs and columns are inputs. A dense weight is one expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Matrix {
    pub experts: usize,
    pub rows: usize,
    pub cols: usize,
    pub format: Format,
}

impl Matrix {
    pub fn row_bytes(&self) -> usize {
        self.cols * self.format.value_bytes()
    }

    /// The size of the values, without their scales.
    pub fn bytes(&self) -> usize {
        self.experts * self.rows * self.row_bytes()
    }

    pub fn scale_count(&self) -> usize {
        match self.format {
            Format::Fp8Block => self.experts * self.rows.div_ceil(SCALE_BLOCK) * self.cols.div_ceil(SCALE_BLOCK),
            Format::Fp8Row => self.experts * self.rows,
            Format::Bf16 | Format::F16 | Format::F32 => 0,
        }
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

    fn vector(&self, vector: VectorId) -> Result<Vec<f32>, WeightError>;

    /// The checkpoint's scales for a KV cache, if it has any. Only a device with an FP8 KV cache asks, so no other
    /// refuses a checkpoint for them.
    fn kv_scales(&self, cache: KvCacheId) -> Result<Option<KvScales>, WeightError>;
}
