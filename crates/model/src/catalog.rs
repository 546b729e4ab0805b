//! Finds the tensors that a model names, checks them, and tells from them how each matrix is stored.

use std::collections::HashSet;
use std::sync::Arc;

use octavo_checkpoint::{Dtype, Tensor, Tensors};
use octavo_ops::{Format, SCALE_BLOCK};

use crate::kv_scales::{KvContents, KvScaleTensors};
use crate::quantization::DeclaredFormats;
use crate::ue8m0::InexactScales;
use crate::{Result, four_bit};

/// Tensors that may go unread: static activation scales, since activations are scaled as they come; KV scales, which
/// only an FP8 KV cache reads; and RoPE's frequencies and a packed weight's shape, which follow from the config.
const UNUSED_ENDINGS: [&str; 11] = [
    ".input_scale",
    ".input_global_scale",
    ".act_scale",
    ".kv_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".output_scale",
    ".prob_output_scale",
    ".rotary_emb.inv_freq",
    ".weight_shape",
];

const FP8_SCALE_NAMES: [&str; 3] = ["weight_scale_inv", "weight_scale", "scale"];

/// Whether published checkpoints quantise a matrix, which only matters to a plan.
#[derive(Clone, Copy, Debug)]
pub(crate) enum WeightKind {
    Linear,
    Plain,
}

/// A module's weight, as a model expects it.
#[derive(Clone, Debug)]
pub(crate) struct WeightSpec {
    pub(crate) module: String,
    /// In values, however they are packed.
    pub(crate) shape: Vec<usize>,
    pub(crate) kind: WeightKind,
    pub(crate) has_bias: bool,
}

/// A matrix's tensors.
#[derive(Clone, Debug)]
pub(crate) struct StoredMatrix {
    pub(crate) format: Format,
    pub(crate) values: Arc<Tensor>,
    /// FP8's scales, or NVFP4's global scale.
    pub(crate) scales: Option<Arc<Tensor>>,
    pub(crate) group_scales: Option<Arc<Tensor>>,
    pub(crate) bias: Option<Arc<Tensor>>,
}

/// A checkpoint's tensors. `octavo plan` has none, and then gets the formats that `config.json` declares.
#[derive(Clone, Copy)]
pub(crate) struct Catalog<'a> {
    declared: &'a DeclaredFormats,
    tensors: Option<&'a Tensors>,
    inexact_scales: Option<&'a InexactScales>,
    /// What the checkpoint puts before every name that the model asks for.
    pub(crate) prefix: &'static str,
}

impl<'a> Catalog<'a> {
    pub(crate) fn new(declared: &'a DeclaredFormats, checkpoint: Option<(&'a Tensors, &'a InexactScales)>) -> Self {
        let (tensors, inexact_scales) = checkpoint.unzip();
        Self { declared, tensors, inexact_scales, prefix: "" }
    }

    pub(crate) fn full_name(&self, name: &str) -> String {
        [self.prefix, name].concat()
    }

    pub(crate) fn vector(&self, name: &str, shape: &[usize]) -> Result<Option<Arc<Tensor>>> {
        self.tensors.map(|tensors| floats(tensors, &self.full_name(name), shape)).transpose()
    }

    pub(crate) fn integers(&self, name: &str, shape: &[usize]) -> Result<Option<Arc<Tensor>>> {
        let Some(tensors) = self.tensors else { return Ok(None) };
        let tensor = tensors.require(&self.full_name(name))?;
        check_shape(tensor, shape)?;
        match tensor.dtype {
            Dtype::I64 | Dtype::I32 => Ok(Some(tensor.clone())),
            other => Err(tensor.error(format!("is {other}, but must be I64 or I32")).into()),
        }
    }

    pub(crate) fn kv_scales(&self, module: &str, contents: KvContents) -> KvScaleTensors {
        KvScaleTensors::find(self.tensors, &self.full_name(module), contents)
    }

    pub(crate) fn matrix(&self, spec: &WeightSpec) -> Result<(Format, Option<StoredMatrix>)> {
        let module = &self.full_name(&spec.module);
        let Some(tensors) = self.tensors else {
            let is_linear = matches!(spec.kind, WeightKind::Linear);
            return Ok((if is_linear { self.declared.of_projection(module) } else { self.declared.plain }, None));
        };
        let mut stored = match four_bit::find(tensors, module, &spec.shape)? {
            Some(stored) => stored,
            None => self.unpacked(tensors, module, &spec.shape)?,
        };
        if spec.has_bias {
            let name = format!("{module}{}bias", if stored.format == Format::Mxfp4 { '_' } else { '.' });
            stored.bias = Some(floats(tensors, &name, &spec.shape[..spec.shape.len() - 1])?);
        }
        Ok((stored.format, Some(stored)))
    }

    pub(crate) fn is_microscaled(&self, spec: &WeightSpec, format: Format) -> bool {
        let is_inexact = format == Format::Fp8Block && self.inexact_scales.is_some_and(|it| it.include(&spec.module));
        self.declared.has_microscaled_activations(format) && !is_inexact
    }

    fn unpacked(&self, tensors: &Tensors, module: &str, shape: &[usize]) -> Result<StoredMatrix> {
        let values = tensors.require(&format!("{module}.weight"))?.clone();
        check_shape(&values, shape)?;
        let (format, scales) = match values.dtype {
            Dtype::BF16 => (Format::Bf16, None),
            Dtype::F16 => (Format::F16, None),
            Dtype::F32 => (Format::F32, None),
            Dtype::F8_E4M3 => {
                let names = FP8_SCALE_NAMES.map(|leaf| format!("{module}.{leaf}"));
                let missing = || values.error(format!("is FP8, but has no `{}` or `{}`", names[0], names[1]));
                let scales = fp8_scales(tensors, module).ok_or_else(missing)?;
                (self.fp8_format(&values, scales)?, Some(scales.clone()))
            }
            other => return Err(values.error(format!("is {other}, but must be F8_E4M3, BF16, F16 or F32")).into()),
        };
        Ok(StoredMatrix { format, values, scales, group_scales: None, bias: None })
    }

    fn fp8_format(&self, values: &Tensor, scales: &Tensor) -> Result<Format> {
        if scales.dtype != Dtype::F8_E8M0 {
            check_float(scales)?;
        }
        let [rows, cols] = as_matrix(&values.shape);
        let grid = [rows.div_ceil(SCALE_BLOCK), cols.div_ceil(SCALE_BLOCK)];
        // A matrix of one block has one scale either way, and should match the matrices that it is stacked with.
        let expects_blocks = scales.name.ends_with("_inv") || self.declared.linear == Format::Fp8Block;
        match as_matrix(&scales.shape) {
            shape if shape == grid && (expects_blocks || grid != [1, 1]) => Ok(Format::Fp8Block),
            shape if !scales.name.ends_with("_inv") && (shape == [1, 1] || shape == [rows, 1]) => Ok(Format::Fp8Row),
            _ => {
                let others = if expects_blocks { String::new() } else { format!(", [{rows}, 1] or a single value") };
                Err(scales.error(format!("has the shape {:?}, but must be {grid:?}{others}", scales.shape)).into())
            }
        }
    }
}

pub(crate) fn fp8_scales<'t>(tensors: &'t Tensors, module: &str) -> Option<&'t Arc<Tensor>> {
    FP8_SCALE_NAMES.iter().find_map(|leaf| tensors.get(&format!("{module}.{leaf}")))
}

/// A shape as rows and columns: stacked experts lie one below another, and a vector is a column.
pub(crate) fn as_matrix(shape: &[usize]) -> [usize; 2] {
    match *shape {
        [] => [1, 1],
        [rows] => [rows, 1],
        [ref leading @ .., cols] => [leading.iter().product(), cols],
    }
}

fn floats(tensors: &Tensors, name: &str, shape: &[usize]) -> Result<Arc<Tensor>> {
    let tensor = tensors.require(name)?;
    check_shape(tensor, shape)?;
    check_float(tensor)?;
    Ok(tensor.clone())
}

pub(crate) fn check_shape(tensor: &Tensor, expected: &[usize]) -> Result<()> {
    if tensor.shape != expected {
        return Err(tensor
            .error(format!("has the shape {:?}, but config.json implies {expected:?}", tensor.shape))
            .into());
    }
    Ok(())
}

pub(crate) fn check_float(tensor: &Tensor) -> Result<()> {
    match tensor.dtype {
        Dtype::F32 | Dtype::BF16 | Dtype::F16 => Ok(()),
        other => Err(tensor.error(format!("is {other}, but must be F32, BF16 or F16")).into()),
    }
}

/// A tensor that nothing reads means that the checkpoint is not the model that we would run.
pub(crate) fn refuse_unexplained(
    tensors: &Tensors,
    used: &HashSet<&str>,
    skipped_modules: &[String],
    architecture: &str,
) -> Result<()> {
    let is_explained = |name: &str| {
        used.contains(name)
            || UNUSED_ENDINGS.iter().any(|ending| name.ends_with(ending))
            || skipped_modules.iter().any(|module| name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.')))
    };
    let unexplained: Vec<&Tensor> = tensors.iter().filter(|tensor| !is_explained(&tensor.name)).collect();
    let Some(first) = unexplained.iter().min_by_key(|tensor| &tensor.name) else { return Ok(()) };
    let others = if unexplained.len() > 1 { format!(" (with {} more)", unexplained.len() - 1) } else { String::new() };
    Err(first.error(format!("is no part of the {architecture} that config.json describes{others}")).into())
}
