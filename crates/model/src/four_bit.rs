//! The names and shapes under which checkpoints keep four-bit weights.

use std::sync::Arc;

use octavo_checkpoint::{Dtype, Tensor, Tensors};
use octavo_ops::Format;

use crate::Result;
use crate::catalog::{StoredMatrix, check_float, check_shape};

/// compressed-tensors' name for NVFP4's global scale, which divides where ModelOpt's multiplies.
pub(crate) const GLOBAL_DIVISOR: &str = ".weight_global_scale";

/// The module's weight, if it is stored in four bits. `shape` counts values.
pub(crate) fn find(tensors: &Tensors, module: &str, shape: &[usize]) -> Result<Option<StoredMatrix>> {
    let tensor = |ending: &str| tensors.get(&[module, ending].concat());
    let in_bytes = || tensor(".weight").filter(|weight| matches!(weight.dtype, Dtype::U8 | Dtype::I8));
    let Some(values) = tensor("_blocks").or_else(|| tensor(".weight_packed")).or_else(in_bytes) else {
        return Ok(None);
    };
    let (&cols, rows) = shape.split_last().expect("a matrix has columns");
    let packed = |ending: &str, dtype: Dtype, row: &[usize]| -> Result<Arc<Tensor>> {
        let tensor = tensors.require(&[module, ending].concat())?;
        if tensor.dtype != dtype {
            return Err(tensor.error(format!("is {}, but must be {dtype}", tensor.dtype)).into());
        }
        check_shape(tensor, &[rows, row].concat())?;
        Ok(tensor.clone())
    };
    let ending = &values.name[module.len()..];
    let (format, values, group_scales) = match (ending, values.dtype) {
        ("_blocks", _) => {
            (Format::Mxfp4, packed(ending, Dtype::U8, &[cols / 32, 16])?, packed("_scales", Dtype::U8, &[cols / 32])?)
        }
        (_, Dtype::I8) => {
            (Format::Mxfp4, packed(ending, Dtype::I8, &[cols / 2])?, packed(".scale", Dtype::F8_E8M0, &[cols / 32])?)
        }
        (_, Dtype::I32) => (
            Format::Int4,
            packed(ending, Dtype::I32, &[cols / 8])?,
            packed(".weight_scale", Dtype::BF16, &[cols / 32])?,
        ),
        _ => (
            Format::Nvfp4,
            packed(ending, Dtype::U8, &[cols / 2])?,
            packed(".weight_scale", Dtype::F8_E4M3, &[cols / 16])?,
        ),
    };
    let global = if ending == ".weight" { ".weight_scale_2" } else { GLOBAL_DIVISOR };
    let scales = (format == Format::Nvfp4).then(|| single_float(tensors, &[module, global].concat())).transpose()?;
    Ok(Some(StoredMatrix { format, values, scales, group_scales: Some(group_scales), bias: None }))
}

fn single_float(tensors: &Tensors, name: &str) -> Result<Arc<Tensor>> {
    let tensor = tensors.require(name)?;
    check_float(tensor)?;
    if tensor.shape.iter().product::<usize>() != 1 {
        return Err(tensor.error(format!("has the shape {:?}, but must be a single value", tensor.shape)).into());
    }
    Ok(tensor.clone())
}

/// The kernels widen group scales as if they were finite.
pub(crate) fn are_finite(format: Format, group_scales: &[u8]) -> bool {
    match format {
        Format::Mxfp4 => group_scales.iter().fold(0, |most, &byte| most.max(byte)) < 0xFF,
        Format::Nvfp4 => group_scales.iter().fold(0, |most, byte| most.max(byte & 0x7F)) < 0x7F,
        _ => {
            group_scales.as_chunks().0.iter().fold(0, |most, &bits| most.max(u16::from_le_bytes(bits) & 0x7FFF))
                < 0x7F80
        }
    }
}
