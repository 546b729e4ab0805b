//! The scales of an FP8 KV cache, under each name that published checkpoints give them.

use std::sync::Arc;

use octavo_checkpoint::{CheckpointError, Tensor, Tensors};
use octavo_ops::KvScales;

// Under an attention module; the first that exists counts. `kv_scale` is the old name, and serves for both.
const KEY_NAMES: [&str; 4] = ["k_scale", "k_proj.k_scale", "kv_scale", "k_proj.output_scale"];
const VALUE_NAMES: [&str; 4] = ["v_scale", "v_proj.v_scale", "kv_scale", "v_proj.output_scale"];

const FIX: &str = "mend the checkpoint, or serve it without --kv-cache-dtype fp8";

/// What a layer keeps in its KV cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KvContents {
    KeysAndValues,
    /// MLA's latent, which takes the keys' scale.
    Latents,
}

/// One layer's scales. They are checked only when read, since a 16-bit KV cache has no use for them.
#[derive(Debug)]
pub(crate) struct KvScaleTensors {
    contents: KvContents,
    key: Option<Arc<Tensor>>,
    value: Option<Arc<Tensor>>,
}

impl KvScaleTensors {
    pub(crate) fn find(tensors: Option<&Tensors>, module: &str, contents: KvContents) -> Self {
        let first = |names: [&str; 4]| names.iter().find_map(|name| tensors?.get(&format!("{module}.{name}")).cloned());
        Self { contents, key: first(KEY_NAMES), value: first(VALUE_NAMES) }
    }

    pub(crate) fn read(&self) -> Result<Option<KvScales>, CheckpointError> {
        let value = if self.contents == KvContents::Latents {
            self.key.as_ref().or(self.value.as_ref())
        } else {
            self.value.as_ref()
        };
        match (&self.key, value) {
            (Some(key), Some(value)) => Ok(Some(KvScales { key: read_scale(key)?, value: read_scale(value)? })),
            (Some(key), None) => Err(key.error(format!("has no `v_scale` beside it; {FIX}"))),
            (None, Some(value)) => Err(value.error(format!("has no `k_scale` beside it; {FIX}"))),
            (None, None) => Ok(None),
        }
    }
}

fn read_scale(tensor: &Tensor) -> Result<f32, CheckpointError> {
    match tensor.floats()?[..] {
        // The kernels would flush a subnormal scale to zero.
        [scale] if scale > 0.0 && scale.is_normal() => Ok(scale),
        [scale] => Err(tensor.error(format!("is {scale:?}, but a KV scale must be a normal number above zero; {FIX}"))),
        _ => {
            Err(tensor.error(format!("has the shape {:?}, but per-head KV scales are not served; {FIX}", tensor.shape)))
        }
    }
}
