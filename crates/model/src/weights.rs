//! A rank's weights, read straight from the checkpoint's files. A matrix is a stack of pieces of tensors.

use std::ops::Range;
use std::sync::Arc;

use octavo_checkpoint::{CheckpointError, Tensor};
use octavo_ops::{Format, Matrix, MatrixId, SCALE_BLOCK, VectorId, WeightError, WeightSource};

use crate::catalog::{Stored, as_matrix};

/// A cut by columns reads whole rows, about this many bytes at a time, since a call for each row is far slower.
const SCRATCH_BYTES: usize = 1 << 18;

/// A rectangle of a tensor. Rows and columns of the matrix that no piece covers are zero.
#[derive(Debug)]
pub(crate) struct Piece {
    pub(crate) stored: Stored,
    pub(crate) rows: Range<usize>,
    pub(crate) cols: Range<usize>,
    /// Where it lies in the matrix, counted through all groups.
    pub(crate) first_row: usize,
}

#[derive(Debug, Default)]
pub struct Weights {
    pub(crate) matrices: Vec<(Matrix, Vec<Piece>)>,
    pub(crate) vectors: Vec<Arc<Tensor>>,
}

impl Weights {
    pub(crate) fn tensor_names(&self) -> impl Iterator<Item = &str> {
        let stored = self.matrices.iter().flat_map(|(_, pieces)| pieces).map(|piece| &piece.stored);
        let tensors = stored.flat_map(|stored| stored.scales.iter().chain([&stored.values]));
        tensors.chain(&self.vectors).map(|tensor| tensor.name.as_str())
    }
}

impl WeightSource for Weights {
    fn read_rows(&self, matrix: MatrixId, rows: Range<usize>, into: &mut [u8]) -> Result<(), WeightError> {
        let (matrix, pieces) = &self.matrices[matrix.0];
        assert!(rows.end <= matrix.groups * matrix.rows && into.len() == rows.len() * matrix.row_bytes());
        let offset = |row: usize| (row - rows.start) * matrix.row_bytes();
        let first = pieces.partition_point(|piece| piece.first_row + piece.rows.len() <= rows.start);
        let mut filled = rows.start;
        for piece in pieces[first..].iter().take_while(|piece| piece.first_row < rows.end) {
            let (start, end) = (piece.first_row.max(rows.start), rows.end.min(piece.first_row + piece.rows.len()));
            into[offset(filled)..offset(start)].fill(0);
            piece.read(matrix, start - piece.first_row, &mut into[offset(start)..offset(end)]).map_err(failed)?;
            filled = end;
        }
        into[offset(filled)..].fill(0);
        Ok(())
    }

    fn scales(&self, matrix: MatrixId) -> Result<Vec<f32>, WeightError> {
        let (matrix, pieces) = &self.matrices[matrix.0];
        let mut scales = Vec::with_capacity(matrix.scale_count());
        for piece in pieces {
            piece.append_scales(matrix.format, &mut scales).map_err(failed)?;
        }
        Ok(scales)
    }

    fn vector(&self, vector: VectorId) -> Result<Vec<f32>, WeightError> {
        self.vectors[vector.0].floats().map_err(failed)
    }
}

impl Piece {
    /// Fills whole rows of the matrix, from the piece's row `first` on.
    fn read(&self, matrix: &Matrix, first: usize, into: &mut [u8]) -> Result<(), CheckpointError> {
        let (tensor, value_bytes) = (&self.stored.values, matrix.format.value_bytes());
        let stored_row_bytes = as_matrix(&tensor.shape)[1] * value_bytes;
        let mut offset = (self.rows.start + first) * stored_row_bytes;
        let wanted = self.cols.start * value_bytes..self.cols.end * value_bytes;
        if wanted.len() == stored_row_bytes && wanted.len() == matrix.row_bytes() {
            return tensor.read(offset, into);
        }
        let mut scratch = Vec::new();
        for rows in into.chunks_mut(SCRATCH_BYTES.div_ceil(stored_row_bytes) * matrix.row_bytes()) {
            scratch.resize(rows.len() / matrix.row_bytes() * stored_row_bytes, 0);
            tensor.read(offset, &mut scratch)?;
            offset += scratch.len();
            for (row, stored) in rows.chunks_mut(matrix.row_bytes()).zip(scratch.chunks(stored_row_bytes)) {
                row[..wanted.len()].copy_from_slice(&stored[wanted.clone()]);
                row[wanted.len()..].fill(0);
            }
        }
        Ok(())
    }

    fn append_scales(&self, format: Format, into: &mut Vec<f32>) -> Result<(), CheckpointError> {
        let Some(tensor) = &self.stored.scales else { return Ok(()) };
        let scales = tensor.floats()?;
        let blocks = |range: &Range<usize>| range.start / SCALE_BLOCK..range.end.div_ceil(SCALE_BLOCK);
        match (format, scales.as_slice()) {
            (Format::Fp8Block, _) => {
                let width = as_matrix(&tensor.shape)[1];
                into.extend(blocks(&self.rows).flat_map(|row| &scales[row * width..][blocks(&self.cols)]));
            }
            (_, &[for_all_rows]) => into.extend(self.rows.clone().map(|_| for_all_rows)),
            _ => into.extend(&scales[self.rows.clone()]),
        }
        Ok(())
    }
}

fn failed(error: CheckpointError) -> WeightError {
    WeightError(error.to_string())
}
