//! Parts of the checkpoint's matrices, and how they stack into a rank's.

use std::ops::Range;

use octavo_ops::{Format, Matrix, SCALE_BLOCK};

use crate::catalog::{Catalog, WeightKind, as_matrix};
use crate::weights::TensorPiece;
use crate::{ModelError, Result};

/// Some rows and columns of a module's weight.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    module: String,
    shape: Vec<usize>,
    kind: WeightKind,
    pub(super) rows: Range<usize>,
    cols: Range<usize>,
    /// Rows and columns of zeros that follow its own.
    padding: [usize; 2],
}

impl Slice {
    /// The whole of a weight that published checkpoints quantise.
    pub(crate) fn linear(module: String, rows: usize, cols: usize) -> Self {
        Self {
            module,
            shape: vec![rows, cols],
            kind: WeightKind::Linear,
            rows: 0..rows,
            cols: 0..cols,
            padding: [0, 0],
        }
    }

    /// The whole of a weight that published checkpoints leave unquantised.
    pub(crate) fn plain(module: String, rows: usize, cols: usize) -> Self {
        Self { kind: WeightKind::Plain, ..Self::linear(module, rows, cols) }
    }

    /// One expert of a weight that holds them all.
    pub(crate) fn stacked(module: String, shape @ [_, rows, cols]: [usize; 3], expert: usize) -> Self {
        Self { shape: shape.into(), rows: expert * rows..(expert + 1) * rows, ..Self::linear(module, rows, cols) }
    }

    /// Narrows the slice to some of its own rows.
    pub(crate) fn rows(self, rows: Range<usize>) -> Self {
        Self { rows: self.rows.start + rows.start..self.rows.start + rows.end, ..self }
    }

    pub(crate) fn cols(self, cols: Range<usize>) -> Self {
        Self { cols: self.cols.start + cols.start..self.cols.start + cols.end, ..self }
    }

    pub(super) fn padded(self, rows: usize, cols: usize) -> Self {
        Self { padding: [rows, cols], ..self }
    }

    pub(super) fn format(&self, catalog: Catalog<'_>) -> Result<Format> {
        Ok(catalog.matrix(&self.module, &self.shape, self.kind)?.0)
    }

    fn check_whole_blocks(&self) -> Result<()> {
        let [rows, cols] = as_matrix(&self.shape);
        for (shard, whole, side) in [(&self.rows, rows, "rows"), (&self.cols, cols, "columns")] {
            if [shard.start, shard.end].iter().any(|&edge| edge != whole && !edge.is_multiple_of(SCALE_BLOCK)) {
                return Err(ModelError::Indivisible(format!(
                    "cutting the {whole} {side} of `{}` into parts of {} would split its FP8 blocks of {SCALE_BLOCK}",
                    self.module,
                    shard.len(),
                )));
            }
        }
        Ok(())
    }
}

/// Whether the slices share a format and, stacked, each would start on an FP8 block of its own.
pub(super) fn can_stack(catalog: Catalog<'_>, slices: &[Slice]) -> Result<bool> {
    for pair in slices.windows(2) {
        let format = pair[0].format(catalog)?;
        let ends_inside_a_block = format == Format::Fp8Block && !pair[0].rows.len().is_multiple_of(SCALE_BLOCK);
        if ends_inside_a_block || format != pair[1].format(catalog)? {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(super) fn stack(catalog: Catalog<'_>, experts: usize, slices: &[Slice]) -> Result<(Matrix, Vec<TensorPiece>)> {
    let first = &slices[0];
    let format = first.format(catalog)?;
    let cols = first.cols.len() + first.padding[1];
    let mut pieces = Vec::new();
    let mut rows = 0;
    for slice in slices {
        let (own_format, stored) = catalog.matrix(&slice.module, &slice.shape, slice.kind)?;
        if let Some(stored) = stored {
            if own_format != format {
                let problem =
                    format!("is {own_format:?}, but runs as one with `{}`, which is {format:?}", first.module);
                return Err(stored.values.error(problem).into());
            }
            pieces.push(TensorPiece { stored, rows: slice.rows.clone(), cols: slice.cols.clone(), first_row: rows });
        }
        if format == Format::Fp8Block {
            slice.check_whole_blocks()?;
        }
        rows += slice.rows.len() + slice.padding[0];
    }
    Ok((Matrix { experts, rows: rows / experts, cols, format }, pieces))
}
