//! A rank's weights, read straight from the checkpoint's files. A matrix is a stack of pieces of tensors.

use std::ops::Range;
use std::sync::Arc;

use octavo_checkpoint::{CheckpointError, Tensor};
use octavo_ops::{Format, KvCacheId, KvScales, Matrix, MatrixId, SCALE_BLOCK, VectorId, WeightError, WeightSource};

use crate::catalog::{StoredMatrix, as_matrix};
use crate::kv_scales::KvScaleTensors;
use crate::reads::{RowSpan, SharedReads};

/// A rectangle of a tensor. Rows and columns of the matrix that no piece covers are zero.
#[derive(Debug)]
pub(crate) struct TensorPiece {
    pub(crate) stored: StoredMatrix,
    pub(crate) rows: Range<usize>,
    pub(crate) cols: Range<usize>,
    /// The matrix's row at which the piece starts, counted through all experts.
    pub(crate) first_row: usize,
}

#[derive(Debug, Default)]
pub struct Weights {
    pub(crate) matrices: Vec<(Matrix, Vec<TensorPiece>)>,
    pub(crate) vectors: Vec<Arc<Tensor>>,
    pub(crate) kv_scales: Vec<KvScaleTensors>,
    reads: Arc<SharedReads>,
}

impl Weights {
    /// Lets one read of a byte serve all of these ranks, which should then load side by side.
    pub fn share_reads(mut ranks: Vec<&mut Self>) {
        let reads = Arc::new(SharedReads::among(ranks.iter().map(|rank| rank.spans())));
        ranks.iter_mut().for_each(|rank| rank.reads = reads.clone());
    }

    pub(crate) fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.spans().map(|span| span.tensor.name.as_str())
    }

    fn spans(&self) -> impl Iterator<Item = RowSpan<'_>> {
        let pieces = || self.matrices.iter().flat_map(|(_, pieces)| pieces);
        let small = pieces().flat_map(|piece| &piece.stored.scales).chain(&self.vectors);
        pieces().map(TensorPiece::span).chain(small.map(|tensor| RowSpan::whole(tensor)))
    }

    fn floats(&self, tensor: &Tensor) -> Result<Vec<f32>, WeightError> {
        let span = RowSpan::whole(tensor);
        let mut bytes = Vec::new();
        self.reads.visit(&span, span.rows.clone(), |some| bytes.extend_from_slice(some))?;
        tensor.floats_from(&bytes).map_err(failed)
    }
}

impl WeightSource for Weights {
    fn read_rows(&self, matrix: MatrixId, rows: Range<usize>, into: &mut [u8]) -> Result<(), WeightError> {
        let (matrix, pieces) = &self.matrices[matrix.0];
        assert!(rows.end <= matrix.experts * matrix.rows && into.len() == rows.len() * matrix.row_bytes());
        let offset = |row: usize| (row - rows.start) * matrix.row_bytes();
        let first = pieces.partition_point(|piece| piece.first_row + piece.rows.len() <= rows.start);
        let mut filled = rows.start;
        for piece in pieces[first..].iter().take_while(|piece| piece.first_row < rows.end) {
            let (start, end) = (piece.first_row.max(rows.start), rows.end.min(piece.first_row + piece.rows.len()));
            into[offset(filled)..offset(start)].fill(0);
            piece.read(&self.reads, matrix, start - piece.first_row, &mut into[offset(start)..offset(end)])?;
            filled = end;
        }
        into[offset(filled)..].fill(0);
        Ok(())
    }

    fn scales(&self, matrix: MatrixId) -> Result<Vec<f32>, WeightError> {
        let (matrix, pieces) = &self.matrices[matrix.0];
        let mut scales = Vec::with_capacity(matrix.scale_count());
        for piece in pieces {
            let Some(tensor) = &piece.stored.scales else { continue };
            piece.append_scales(matrix.format, tensor, &self.floats(tensor)?, &mut scales);
        }
        Ok(scales)
    }

    fn vector(&self, vector: VectorId) -> Result<Vec<f32>, WeightError> {
        self.floats(&self.vectors[vector.0])
    }

    fn kv_scales(&self, cache: KvCacheId) -> Result<Option<KvScales>, WeightError> {
        self.kv_scales[cache.0].read().map_err(failed)
    }
}

impl TensorPiece {
    /// A shard of columns reads whole rows too, since a call for each row is far slower.
    fn span(&self) -> RowSpan<'_> {
        let tensor = &self.stored.values;
        RowSpan { tensor, rows: self.rows.clone(), row_bytes: as_matrix(&tensor.shape)[1] * tensor.dtype.bitsize() / 8 }
    }

    /// Fills whole rows of the matrix, from the piece's row `first` on.
    fn read(&self, reads: &SharedReads, matrix: &Matrix, first: usize, into: &mut [u8]) -> Result<(), WeightError> {
        let span = self.span();
        let first = self.rows.start + first;
        let value_bytes = matrix.format.value_bytes();
        let wanted = self.cols.start * value_bytes..self.cols.end * value_bytes;
        if wanted.len() == span.row_bytes && wanted.len() == matrix.row_bytes() && !reads.is_shared(&span) {
            return span.tensor.read(first * span.row_bytes, into).map_err(failed);
        }
        let mut rows = into.chunks_mut(matrix.row_bytes());
        reads.visit(&span, first..first + rows.len(), |stored| {
            for (stored, row) in stored.chunks(span.row_bytes).zip(&mut rows) {
                row[..wanted.len()].copy_from_slice(&stored[wanted.clone()]);
                row[wanted.len()..].fill(0);
            }
        })
    }

    fn append_scales(&self, format: Format, tensor: &Tensor, scales: &[f32], into: &mut Vec<f32>) {
        let blocks = |range: &Range<usize>| range.start / SCALE_BLOCK..range.end.div_ceil(SCALE_BLOCK);
        match (format, scales) {
            (Format::Fp8Block, _) => {
                let width = as_matrix(&tensor.shape)[1];
                into.extend(blocks(&self.rows).flat_map(|row| &scales[row * width..][blocks(&self.cols)]));
            }
            (_, &[for_all_rows]) => into.extend(self.rows.clone().map(|_| for_all_rows)),
            _ => into.extend(&scales[self.rows.clone()]),
        }
    }
}

pub(crate) fn failed(error: CheckpointError) -> WeightError {
    WeightError(error.to_string())
}
