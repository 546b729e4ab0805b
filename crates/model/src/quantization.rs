//! What a model's settings say of its weights. They rule out schemes that are not built, and stand in for the tensors
//! in a plan; when loading, the tensors decide.

use std::path::Path;

use octavo_checkpoint::Config;
use octavo_ops::{Format, SCALE_BLOCK};

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeclaredFormats {
    /// The format of attention's and the MLPs' projections.
    pub(crate) linear: Format,
    /// The format of embeddings, routers and the LM head.
    pub(crate) plain: Format,
}

impl DeclaredFormats {
    pub(crate) fn declared(folder: &Path, config: &Config) -> Result<Self> {
        let dtype: Option<String> = config.optional("dtype")?.or(config.optional("torch_dtype")?);
        let plain = match dtype.as_deref() {
            Some("float16") => Format::F16,
            Some("float32") => Format::F32,
            _ => Format::Bf16,
        };
        let model_opt = folder.join("hf_quant_config.json");
        let section = match config.section("quantization_config")?.or(config.section("compression_config")?) {
            None if model_opt.exists() => Config::read(&model_opt)?.section("quantization")?,
            section => section,
        };
        Ok(Self { linear: section.map_or(Ok(plain), |section| quantised_format(&section))?, plain })
    }
}

fn quantised_format(section: &Config) -> Result<Format> {
    let method: Option<String> = section.optional("quant_method")?;
    match method.as_deref() {
        Some("fp8") => {
            section.only("fmt", "e4m3")?;
            section.only("weight_block_size", [SCALE_BLOCK; 2])?;
            let block: Option<[usize; 2]> = section.optional("weight_block_size")?;
            Ok(if block.is_some() { Format::Fp8Block } else { Format::Fp8Row })
        }
        Some("compressed-tensors") => compressed_tensors_format(section),
        Some("modelopt") | None => {
            section.required::<String>("quant_algo")?;
            section.only("quant_algo", "FP8")?;
            Ok(Format::Fp8Row)
        }
        Some(other) => {
            let problem = format!("is {other:?}, but only FP8 is served: fp8, compressed-tensors or modelopt");
            Err(section.error("quant_method", problem).into())
        }
    }
}

fn compressed_tensors_format(section: &Config) -> Result<Format> {
    if section.section("transform_config")?.is_some_and(|transforms| transforms.keys().next().is_some()) {
        return Err(section.error("transform_config", "rotates activations, which is not served").into());
    }
    let mut format = None;
    if let Some(groups) = section.section("config_groups")? {
        for name in groups.keys() {
            let Some(group) = groups.section(name)? else { continue };
            let Some(weights) = group.section("weights")? else { continue };
            weights.only("type", "float")?;
            weights.only("num_bits", 8)?;
            weights.only("symmetric", true)?;
            weights.only("block_structure", [SCALE_BLOCK; 2])?;
            format = Some(match weights.required::<String>("strategy")?.as_str() {
                "tensor" | "channel" => format.unwrap_or(Format::Fp8Row),
                "block" => Format::Fp8Block,
                other => {
                    let problem = format!("is {other:?}, but only tensor, channel and block are served");
                    return Err(weights.error("strategy", problem).into());
                }
            });
        }
    }
    Ok(format.ok_or_else(|| section.error("config_groups", "names no FP8 weights"))?)
}
