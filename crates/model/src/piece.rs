//! One rectangle of a checkpoint's matrix, and how its rows and scales are read.

use std::ops::Range;

use octavo_checkpoint::Tensor;
use octavo_ops::{Format, Matrix, Rank, SCALE_BLOCK, WeightError};

use crate::catalog::{StoredMatrix, as_matrix};
use crate::four_bit::{self, GLOBAL_DIVISOR};
use crate::reads::{RowSpan, SharedReads};
use crate::weights::failed;

/// Rows and columns of a rank's matrix that no piece covers are zero.
#[derive(Debug)]
pub(crate) struct TensorPiece {
    pub(crate) stored: StoredMatrix,
    /// The whole weight's rows, counted through all experts, and its columns.
    pub(crate) whole: [usize; 2],
    /// The weight may be one of several whose rows alternate in the tensors.
    pub(crate) interleaved: Rank,
    pub(crate) rows: Range<usize>,
    pub(crate) cols: Range<usize>,
    /// The matrix's row at which the piece starts, counted through all experts.
    pub(crate) first_row: usize,
}

impl TensorPiece {
    /// All that the piece reads.
    pub(crate) fn spans(&self) -> impl Iterator<Item = RowSpan<'_>> {
        let by_rows = std::iter::once(&self.stored.values).chain(&self.stored.group_scales);
        by_rows.map(|tensor| self.span(tensor)).chain(self.small_tensors().map(RowSpan::whole))
    }

    fn small_tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.stored.scales.iter().chain(&self.stored.bias).map(AsRef::as_ref)
    }

    /// A shard of columns reads whole rows too, since a call for each row is far slower.
    fn span<'a>(&self, tensor: &'a Tensor) -> RowSpan<'a> {
        RowSpan { tensor, rows: self.rows.clone(), row_bytes: tensor.bytes() / self.whole[0] }
    }

    /// Fills whole rows of the matrix, from the piece's row `first` on.
    pub(crate) fn read(
        &self,
        reads: &SharedReads,
        matrix: &Matrix,
        first: usize,
        into: &mut [u8],
    ) -> Result<(), WeightError> {
        let Matrix { format, cols, .. } = *matrix;
        let row_bytes = matrix.row_bytes();
        let rows = self.rows.start + first..self.rows.start + first + into.len() / row_bytes;
        let span = self.span(&self.stored.values);
        let is_whole = self.cols.len() == cols && span.row_bytes == row_bytes && !format.is_four_bit();
        if is_whole && !reads.is_shared(&span) {
            return span.tensor.read(rows.start * row_bytes, into).map_err(failed);
        }

        let start = self.interleaved.index * self.whole[1] + self.cols.start;
        let mut copy = |span: &RowSpan, bytes: fn(Format, usize) -> usize, place: Range<usize>| {
            let wanted = bytes(format, start)..bytes(format, start + self.cols.len());
            let mut places = into.chunks_mut(row_bytes).map(|row| &mut row[place.clone()]);
            reads.visit(span, rows.clone(), |stored| {
                for (stored, place) in stored.chunks(span.row_bytes).zip(&mut places) {
                    place[..wanted.len()].copy_from_slice(&stored[wanted.clone()]);
                    place[wanted.len()..].fill(0);
                }
            })
        };
        let value_bytes = format.value_bytes(cols);
        copy(&span, Format::value_bytes, 0..value_bytes)?;
        let Some(group_scales) = &self.stored.group_scales else { return Ok(()) };
        copy(&self.span(group_scales), Format::group_scale_bytes, value_bytes..row_bytes)?;
        if !into.chunks(row_bytes).all(|row| four_bit::are_finite(format, &row[value_bytes..])) {
            return Err(failed(group_scales.error("holds a scale that is not finite")));
        }
        Ok(())
    }

    /// Writes the piece's part of the matrix's f32 scales, from those of its own `tensor`.
    pub(crate) fn place_scales(
        &self,
        matrix: &Matrix,
        tensor: &Tensor,
        scales: &[f32],
        into: &mut [f32],
    ) -> Result<(), WeightError> {
        let own_rows = self.first_row..self.first_row + self.rows.len();
        match (matrix.format, scales) {
            (Format::Fp8Block, _) => {
                let blocks = |range: &Range<usize>| range.start / SCALE_BLOCK..range.end.div_ceil(SCALE_BLOCK);
                let width = as_matrix(&tensor.shape)[1];
                let (expert, row) = (self.first_row / matrix.rows, self.first_row % matrix.rows);
                let above = expert * matrix.rows.div_ceil(SCALE_BLOCK) + row / SCALE_BLOCK;
                let places = into.chunks_mut(matrix.cols.div_ceil(SCALE_BLOCK)).skip(above);
                for (place, row) in places.zip(blocks(&self.rows)) {
                    place.copy_from_slice(&scales[row * width..][blocks(&self.cols)]);
                }
            }
            (_, &[divisor]) if tensor.name.ends_with(GLOBAL_DIVISOR) => {
                if !divisor.is_normal() {
                    return Err(failed(tensor.error(format!("is {divisor}, but the weights are divided by it"))));
                }
                into[own_rows].fill(divisor.recip());
            }
            (_, &[for_all_rows]) => into[own_rows].fill(for_all_rows),
            _ => into[own_rows].copy_from_slice(&scales[self.rows.clone()]),
        }
        Ok(())
    }

    /// Writes the piece's part of the matrix's bias, from the whole of its tensor's.
    pub(crate) fn place_bias(&self, bias: &[f32], into: &mut [f32]) {
        let Rank { index, count } = self.interleaved;
        let places = into[self.first_row..].iter_mut().zip(self.rows.clone());
        places.for_each(|(place, row)| *place = bias[row * count + index]);
    }
}
