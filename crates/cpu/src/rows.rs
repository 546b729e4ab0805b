//! Between candle's tensors and the slices that kernels work on.

use candle_core::{CpuStorage, Device, Result, Storage, StorageRef, Tensor, bail};
use rayon::prelude::*;

/// Less work than this, in values, is not worth handing to another thread.
const VALUES_PER_TASK: usize = 1 << 14;

/// The rows of an f32 matrix, which may be some columns of a wider one.
pub(crate) struct RowSlices<'a> {
    storage: StorageRef<'a>,
    start: usize,
    stride: usize,
    pub(crate) count: usize,
    pub(crate) width: usize,
}

impl<'a> RowSlices<'a> {
    pub(crate) fn of(tensor: &'a Tensor) -> Result<Self> {
        let (count, width) = tensor.dims2()?;
        let (storage, layout) = tensor.storage_and_layout();
        let (Storage::Cpu(CpuStorage::F32(_)), &[stride, 1]) = (&*storage, layout.stride()) else {
            bail!("a kernel was given {:?} in {layout:?}, not rows of f32", tensor.dtype())
        };
        Ok(Self { storage, start: layout.start_offset(), stride, count, width })
    }

    pub(crate) fn row(&self, index: usize) -> &[f32] {
        let Storage::Cpu(CpuStorage::F32(values)) = &*self.storage else { unreachable!("`of` checked the storage") };
        &values[self.start + index * self.stride..][..self.width]
    }
}

/// Rows of zeros, end to end, each then given to `fill` with its index.
pub(crate) fn fill_rows<T>(count: usize, width: usize, fill: impl Fn(usize, &mut [T]) + Sync) -> Vec<T>
where
    T: Clone + Default + Send,
{
    let mut values = vec![T::default(); count * width];
    let rows = values.par_chunks_mut(width).with_min_len(VALUES_PER_TASK.div_ceil(width));
    rows.enumerate().for_each(|(index, row)| fill(index, row));
    values
}

pub(crate) fn tensor_from_rows(count: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Result<Tensor> {
    Tensor::from_vec(fill_rows(count, width, fill), (count, width), &Device::Cpu)
}

pub(crate) fn select_rows(tensor: &Tensor, rows: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    tensor.index_select(&Tensor::from_iter(rows.into_iter().map(|row| row as u32), &Device::Cpu)?, 0)
}
