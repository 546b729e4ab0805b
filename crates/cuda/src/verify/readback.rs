//! Brings a check's inputs and results back to the host, as f32.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::Pod;
use candle_core::{D, Device, Tensor};
use half::bf16;
use octavo_ops::{Matrix, SCALE_BLOCK, reference};
use rayon::prelude::*;

use crate::driver::{Gpu, Pinned, Ptr};
use crate::error::Result;
use crate::ops::tensor::{Fp8Rows, PartialSum, Rows, Weight};

/// A weight is dequantised this many rows at a time, so that each band is multiplied while it is still in cache.
const BAND_ROWS: usize = 16;
/// It is read this much at a time, through pinned memory. Filling fresh pages would take longer than judging.
const SLAB_BYTES: usize = 32 << 20;

pub(crate) struct Readback<'a> {
    pub(super) gpu: &'a Gpu,
    /// Grows as weights need it.
    pub(super) slab: &'a RefCell<Option<Pinned>>,
}

impl Readback<'_> {
    pub(crate) fn values<T: Pod>(&self, start: Ptr, count: usize) -> Result<Vec<T>> {
        self.gpu.stream().read(start, count)
    }

    pub(crate) fn bf16(&self, start: Ptr, count: usize) -> Result<Vec<f32>> {
        Ok(self.values::<bf16>(start, count)?.into_iter().map(f32::from).collect())
    }

    pub(crate) fn row(&self, rows: Rows, index: usize) -> Result<Vec<f32>> {
        self.bf16(rows.skip(index).start, rows.width)
    }

    /// Some of the rows, as `[indices, width]`.
    pub(crate) fn tensor(&self, rows: Rows, indices: &[usize]) -> Result<Tensor> {
        let rows = indices.iter().map(|&index| self.row(rows, index)).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::new(rows, &Device::Cpu)?)
    }

    /// An f32 vector, such as a norm's weight.
    pub(crate) fn vector(&self, start: Ptr, length: usize) -> Result<Tensor> {
        Ok(Tensor::new(self.values::<f32>(start, length)?, &Device::Cpu)?)
    }

    pub(crate) fn fp8_row(&self, rows: Fp8Rows, index: usize) -> Result<Vec<f32>> {
        let bytes = self.values::<u8>(rows.values.add_bytes(index * rows.width), rows.width)?;
        let scales = self.values::<f32>(rows.scales, rows.width / SCALE_BLOCK * rows.scale_stride)?;
        let scale = |column: usize| scales[column / SCALE_BLOCK * rows.scale_stride + index];
        Ok(bytes.into_iter().enumerate().map(|(column, byte)| reference::decode_e4m3(byte) * scale(column)).collect())
    }

    /// A row in the layout of `kernels/common/int8_rows.cuh`.
    fn int8_row(&self, rows: Rows, index: usize) -> Result<Vec<f32>> {
        let start = rows.skip(index).start;
        let bytes = self.values::<u8>(start, rows.width)?;
        let scales = self.bf16(start.add_bytes(rows.width), 4 * rows.width / PartialSum::INT8_PIECE)?;
        let value = |column: usize| {
            let lane = column % 8 / 2;
            let byte = bytes[column / 16 * 16 + 4 * lane + column / 8 % 2 * 2 + column % 2];
            (f32::from(byte) - 128.0) * scales[column / PartialSum::INT8_PIECE * 4 + lane]
        };
        Ok((0..rows.width).map(value).collect())
    }

    /// The row that holds each of a token's terms, or -1 where the term is absent.
    pub(crate) fn places(&self, partial: PartialSum, token: usize) -> Result<Vec<i32>> {
        let first = token * partial.terms;
        match partial.places {
            Some(places) => self.values(places.add::<i32>(first), partial.terms),
            None => Ok((first..first + partial.terms).map(|row| row as i32).collect()),
        }
    }

    /// The sum of a token's terms.
    pub(crate) fn partial(&self, partial: PartialSum, token: usize) -> Result<Vec<f32>> {
        let mut sum = vec![0.0; partial.rows.width];
        for place in self.places(partial, token)?.into_iter().filter(|&place| place >= 0) {
            let read = if partial.is_int8 { Self::int8_row } else { Self::row };
            sum.iter_mut().zip(read(self, partial.rows, place as usize)?).for_each(|(sum, term)| *sum += term);
        }
        Ok(sum)
    }

    /// One expert of a weight that a fixture drew.
    pub(crate) fn weight(&self, weight: Weight, expert: usize) -> Result<ReferenceWeight<'_>> {
        let matrix = Matrix { experts: 1, ..weight.matrix };
        let values = weight.values.add_bytes(expert * matrix.bytes());
        let scales = self.values(weight.scales.add::<f32>(expert * matrix.scale_count()), matrix.scale_count())?;
        let bias = matrix.has_bias.then(|| self.vector(weight.bias.add::<f32>(expert * matrix.rows), matrix.rows));
        Ok(ReferenceWeight { read: self, matrix, values, scales, bias: bias.transpose()? })
    }

    fn with_bytes<R>(&self, start: Ptr, count: usize, work: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        let mut slab = self.slab.borrow_mut();
        let long_enough = slab.take().filter(|slab| slab.as_slice::<u8>().len() >= count);
        let slab = slab.insert(long_enough.map_or_else(|| self.gpu.pinned(count.next_power_of_two()), Ok)?);
        work(self.gpu.stream().download(start, slab, count)?)
    }
}

pub(crate) struct ReferenceWeight<'a> {
    read: &'a Readback<'a>,
    matrix: Matrix,
    values: Ptr,
    scales: Vec<f32>,
    bias: Option<Tensor>,
}

impl ReferenceWeight<'_> {
    /// The real values of some rows.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        self.with_stored(&rows, |bytes| Ok(reference::dequantise(&self.matrix, bytes, &self.scales, rows.start)?))
    }

    fn with_stored<R>(&self, rows: &Range<usize>, work: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        let row_bytes = self.matrix.row_bytes();
        self.read.with_bytes(self.values.add_bytes(rows.start * row_bytes), rows.len() * row_bytes, work)
    }

    /// The reference's linear layer, on all cores and without ever holding the whole weight in f32.
    pub(crate) fn linear(&self, input: &Tensor) -> Result<Tensor> {
        self.weighted_linear(input, &vec![1.0; input.dim(0)?])
    }

    /// The same for rows that are already multiplied by their routing `weights`, which the bias then takes too.
    pub(crate) fn weighted_linear(&self, input: &Tensor, weights: &[f32]) -> Result<Tensor> {
        let Self { matrix, scales, .. } = self;
        let slab_rows = SLAB_BYTES / matrix.row_bytes();
        let mut bands = Vec::new();
        for first in (0..matrix.rows).step_by(slab_rows) {
            let band = |(index, bytes): (usize, &[u8])| {
                Ok(reference::linear(input, &reference::dequantise(matrix, bytes, scales, first + index * BAND_ROWS)?)?)
            };
            bands.extend(self.with_stored(&(first..matrix.rows.min(first + slab_rows)), |bytes| {
                bytes.par_chunks(BAND_ROWS * matrix.row_bytes()).enumerate().map(band).collect::<Result<Vec<_>>>()
            })?);
        }
        let product = Tensor::cat(&bands, 1)?;
        let Some(bias) = &self.bias else { return Ok(product) };
        Ok((product + Tensor::new(weights, &Device::Cpu)?.unsqueeze(1)?.broadcast_mul(bias)?)?)
    }
}

/// The reference's RMSNorm of one row.
pub(crate) fn normed_row(row: &[f32], weight: &[f32], epsilon: f32) -> Result<Vec<f32>> {
    let normed = reference::rms_norm(&Tensor::new(row, &Device::Cpu)?, &Tensor::new(weight, &Device::Cpu)?, epsilon)?;
    Ok(normed.to_vec1()?)
}

/// `|got - expected| / |expected|`, and infinite where anything is NaN, so that `f32::max` cannot lose a failure.
pub(crate) fn row_error(got: &[f32], expected: &[f32]) -> f32 {
    let length = |values: &mut dyn Iterator<Item = f32>| values.map(|v| f64::from(v).powi(2)).sum::<f64>().sqrt();
    let difference = length(&mut got.iter().zip(expected).map(|(got, expected)| got - expected));
    let error = difference / length(&mut expected.iter().copied()).max(f64::MIN_POSITIVE);
    if error.is_nan() || got.len() != expected.len() { f32::INFINITY } else { error as f32 }
}

/// The worst `error` between two tensors' rows, which lie along the last dimension.
pub(crate) fn worst_row_error(got: &Tensor, expected: &Tensor, error: impl Fn(&[f32], &[f32]) -> f32) -> Result<f32> {
    if got.shape() != expected.shape() {
        return Ok(f32::INFINITY);
    }
    let rows = |tensor: &Tensor| tensor.reshape(((), tensor.dim(D::Minus1)?))?.to_vec2::<f32>();
    Ok(rows(got)?.iter().zip(rows(expected)?).map(|(got, expected)| error(got, &expected)).fold(0.0, f32::max))
}

/// Up to `count` rows: the first, the last, and a scattering of the others.
pub(crate) fn sampled_rows(rows: usize, count: usize) -> Vec<usize> {
    let mut inner: Vec<_> = (1..rows.saturating_sub(1)).collect();
    fastrand::Rng::with_seed(rows as u64).shuffle(&mut inner);
    let mut sampled: Vec<_> = [0, rows - 1].into_iter().chain(inner).take(count).collect();
    sampled.dedup();
    sampled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nan_or_a_short_row_is_an_infinite_error() {
        assert_eq!(row_error(&[3.0, 4.0], &[3.0, 4.0]), 0.0);
        assert_eq!(row_error(&[3.0, 3.0], &[3.0, 4.0]), 0.2);
        assert_eq!(row_error(&[3.0, f32::NAN], &[3.0, 4.0]), f32::INFINITY);
        assert_eq!(row_error(&[3.0], &[3.0, 4.0]), f32::INFINITY);
    }

    #[test]
    fn one_wrong_row_is_a_tensors_error() {
        let expected = Tensor::new(&[[[30f32, 40.0], [3.0, 4.0]]], &Device::Cpu).unwrap();
        let got = Tensor::new(&[[[30f32, 40.0], [3.0, 3.0]]], &Device::Cpu).unwrap();
        assert_eq!(worst_row_error(&got, &expected, row_error).unwrap(), 0.2);
        assert_eq!(worst_row_error(&got.narrow(1, 0, 1).unwrap(), &expected, row_error).unwrap(), f32::INFINITY);
    }
}
