//! A rank's weights, read straight from the checkpoint's files. A matrix is a stack of pieces of tensors.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use octavo_checkpoint::{CheckpointError, Tensor};
use octavo_ops::{KvCacheId, KvScales, Matrix, MatrixId, VectorId, WeightError, WeightSource};

use crate::catalog::StoredMatrix;
use crate::kv_scales::KvScaleTensors;
use crate::piece::TensorPiece;
use crate::reads::{RowSpan, SharedReads};

#[derive(Debug, Default)]
pub struct Weights {
    pub(crate) matrices: Vec<(Matrix, Vec<TensorPiece>)>,
    /// Each is a part of a tensor, most often all of it.
    pub(crate) vectors: Vec<(Arc<Tensor>, Range<usize>)>,
    /// For each vector that lists experts, how many there are.
    pub(crate) hash_tables: HashMap<usize, usize>,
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
        let pieces = self.matrices.iter().flat_map(|(_, pieces)| pieces);
        pieces.flat_map(TensorPiece::spans).chain(self.vectors.iter().map(|(tensor, _)| RowSpan::whole(tensor)))
    }

    /// Gives `take` each piece of a matrix that has the small tensor, with its values. Stacked experts share one.
    fn each_with(
        &self,
        matrix: MatrixId,
        tensor_of: fn(&StoredMatrix) -> Option<&Arc<Tensor>>,
        mut take: impl FnMut(&TensorPiece, &Tensor, &[f32]) -> Result<(), WeightError>,
    ) -> Result<(), WeightError> {
        let address = |piece: &TensorPiece| tensor_of(&piece.stored).map(Arc::as_ptr);
        for pieces in self.matrices[matrix.0].1.chunk_by(|a, b| address(a) == address(b)) {
            let Some(tensor) = tensor_of(&pieces[0].stored) else { continue };
            let values = self.floats(tensor)?;
            pieces.iter().try_for_each(|piece| take(piece, tensor, &values))?;
        }
        Ok(())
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

    fn scales(&self, id: MatrixId) -> Result<Vec<f32>, WeightError> {
        let matrix = &self.matrices[id.0].0;
        let mut all = vec![0.0; matrix.scale_count()];
        let place =
            |piece: &TensorPiece, tensor: &Tensor, own: &[f32]| piece.place_scales(matrix, tensor, own, &mut all);
        self.each_with(id, |stored| stored.scales.as_ref(), place)?;
        Ok(all)
    }

    fn bias(&self, id: MatrixId) -> Result<Vec<f32>, WeightError> {
        let mut all = vec![0.0; self.matrices[id.0].0.bias_count()];
        let place = |piece: &TensorPiece, _: &Tensor, own: &[f32]| {
            piece.place_bias(own, &mut all);
            Ok(())
        };
        self.each_with(id, |stored| stored.bias.as_ref(), place)?;
        Ok(all)
    }

    fn vector(&self, vector: VectorId) -> Result<Vec<f32>, WeightError> {
        let (tensor, part) = &self.vectors[vector.0];
        let values = &self.floats(tensor)?[part.clone()];
        if let Some(&experts) = self.hash_tables.get(&vector.0)
            && let Some(stray) = values.iter().find(|id| !(0.0..experts as f32).contains(id))
        {
            return Err(failed(tensor.error(format!("names expert {stray}, but there are {experts}"))));
        }
        Ok(values.into())
    }

    fn kv_scales(&self, cache: KvCacheId) -> Result<Option<KvScales>, WeightError> {
        self.kv_scales[cache.0].read().map_err(failed)
    }
}

pub(crate) fn failed(error: CheckpointError) -> WeightError {
    WeightError(error.to_string())
}
