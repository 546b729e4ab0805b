//! Parts of the checkpoint's matrices, and how they stack into a rank's.

use std::ops::Range;

use octavo_ops::{Format, Matrix, Rank, SCALE_BLOCK};

use crate::catalog::{Catalog, WeightKind, WeightSpec, as_matrix};
use crate::piece::TensorPiece;
use crate::{ModelError, Result};

/// A four-bit weight is cut only at multiples of this many columns, which are whole groups in every format.
pub(super) const FOUR_BIT_CUT: usize = 32;

/// Some rows and columns of a module's weight.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    spec: WeightSpec,
    /// Which it is of the weights whose rows alternate in the tensor. `rows` counts its own alone.
    interleaved: Rank,
    pub(super) rows: Range<usize>,
    cols: Range<usize>,
    /// Rows and columns of zeros that follow its own.
    padding: [usize; 2],
}

impl Slice {
    fn whole(module: String, shape: &[usize], kind: WeightKind) -> Self {
        let [rows, cols] = as_matrix(shape);
        let spec = WeightSpec { module, shape: shape.into(), kind, has_bias: false };
        Self { spec, interleaved: Rank { index: 0, count: 1 }, rows: 0..rows, cols: 0..cols, padding: [0, 0] }
    }

    /// The whole of a weight that published checkpoints quantise.
    pub(crate) fn linear(module: String, rows: usize, cols: usize) -> Self {
        Self::whole(module, &[rows, cols], WeightKind::Linear)
    }

    /// The whole of a weight that published checkpoints leave unquantised.
    pub(crate) fn plain(module: String, rows: usize, cols: usize) -> Self {
        Self::whole(module, &[rows, cols], WeightKind::Plain)
    }

    /// One expert of a weight that holds them all.
    pub(crate) fn stacked(module: String, shape @ [_, rows, _]: [usize; 3], expert: usize) -> Self {
        Self::whole(module, &shape, WeightKind::Linear).rows(expert * rows..(expert + 1) * rows)
    }

    pub(super) fn is_whole(&self) -> bool {
        [self.rows.len(), self.cols.len()] == as_matrix(&self.spec.shape)
    }

    pub(crate) fn with_bias(mut self, has_bias: bool) -> Self {
        self.spec.has_bias = has_bias;
        self
    }

    /// The slice's even rows, and its odd rows.
    pub(crate) fn deinterleaved(self) -> [Self; 2] {
        let rows = self.rows.start / 2..self.rows.end / 2;
        [0, 1].map(|index| Self { interleaved: Rank { index, count: 2 }, rows: rows.clone(), ..self.clone() })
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
        Ok(catalog.matrix(&self.spec)?.0)
    }

    fn whole_shape(&self) -> [usize; 2] {
        let [rows, cols] = as_matrix(&self.spec.shape);
        [rows / self.interleaved.count, cols]
    }

    /// Refuses a cut through values that share a scale.
    fn check_cuts(&self, format: Format) -> Result<()> {
        let [rows, cols] = self.whole_shape();
        let module = &self.spec.module;
        if format.is_four_bit() && [self.cols.start, self.cols.end, cols].iter().any(|edge| edge % FOUR_BIT_CUT != 0) {
            return Err(ModelError::Indivisible(format!(
                "taking {} of the {cols} columns of `{module}` would split its four-bit groups of {FOUR_BIT_CUT}",
                self.cols.len(),
            )));
        }
        for (shard, whole, side) in [(&self.rows, rows, "rows"), (&self.cols, cols, "columns")] {
            let splits_a_block = |edge: usize| edge != whole && !edge.is_multiple_of(SCALE_BLOCK);
            if format == Format::Fp8Block && [shard.start, shard.end].into_iter().any(splits_a_block) {
                return Err(ModelError::Indivisible(format!(
                    "cutting the {whole} {side} of `{module}` into parts of {} would split its FP8 blocks of {SCALE_BLOCK}",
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
        let (own_format, stored) = catalog.matrix(&slice.spec)?;
        if let Some(mut stored) = stored {
            if own_format != format {
                let problem =
                    format!("is {own_format:?}, but runs as one with `{}`, which is {format:?}", first.spec.module);
                return Err(stored.values.error(problem).into());
            }
            // Shards of columns are summed, so only the first adds the bias.
            stored.bias.take_if(|_| slice.cols.start > 0);
            let Slice { interleaved, rows: own_rows, cols, .. } = slice.clone();
            let whole = slice.whole_shape();
            pieces.push(TensorPiece { stored, whole, interleaved, rows: own_rows, cols, first_row: rows });
        }
        slice.check_cuts(format)?;
        rows += slice.rows.len() + slice.padding[0];
    }
    let is_microscaled = slices.iter().all(|slice| catalog.is_microscaled(&slice.spec, format));
    Ok((Matrix { experts, rows: rows / experts, cols, format, has_bias: first.spec.has_bias, is_microscaled }, pieces))
}
