//! Which of a checkpoint's block scales really are powers of two.
//!
//! `scale_fmt: "ue8m0"` promises that only of the activations' scales. DeepSeek-V3.1 and V3.2 store their weights' as
//! f32, and some may be any number, so those have to be read.

use std::collections::HashSet;

use octavo_checkpoint::{Dtype, Tensor, Tensors};
use rayon::prelude::*;

use crate::Result;

/// The kinds of projection, such as `o_proj`, with a scale that is no power of two. One such scale counts for its kind
/// in every layer and expert, so that all ranks plan alike whatever they hold.
#[derive(Debug, Default)]
pub(crate) struct InexactScales(HashSet<String>);

impl InexactScales {
    pub(crate) fn find(tensors: &Tensors) -> Result<Self> {
        let inexact = |(module, scales): (&str, &Tensor)| match scales.floats() {
            Ok(scales) => (!scales.into_iter().all(is_power_of_two)).then(|| Ok(kind(module).into())),
            Err(error) => Some(Err(error.into())),
        };
        Vec::from_iter(float_scales(tensors)).into_par_iter().filter_map(inexact).collect::<Result<_>>().map(Self)
    }

    /// What must be assumed if no scale is read.
    pub(crate) fn all_in_floats(tensors: &Tensors) -> Self {
        Self(float_scales(tensors).map(|(module, _)| kind(module).into()).collect())
    }

    pub(crate) fn include(&self, module: &str) -> bool {
        self.0.contains(kind(module))
    }
}

/// Each FP8 module whose scales are stored as floats, with those.
fn float_scales(tensors: &Tensors) -> impl Iterator<Item = (&str, &Tensor)> {
    let scaled = tensors.iter().filter(|tensor| tensor.dtype == Dtype::F8_E4M3).filter_map(|values| {
        let module = values.name.strip_suffix(".weight")?;
        Some((module, crate::catalog::fp8_scales(tensors, module)?.as_ref()))
    });
    scaled.filter(|(_, scales)| matches!(scales.dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16))
}

fn kind(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

/// Whether it has nothing but an exponent.
fn is_power_of_two(scale: f32) -> bool {
    scale.is_normal() && scale.to_bits() & 0x807F_FFFF == 0
}
