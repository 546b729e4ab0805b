//! What a model's settings say of its weights. They rule out schemes that are not built, and stand in for the tensors
//! in a plan; when loading, the tensors decide.

use std::path::Path;

use octavo_checkpoint::Config;
use octavo_ops::{Format, SCALE_BLOCK};
use regex::Regex;

use crate::Result;

/// Where each method lists the modules that it has left unquantised.
const EXCLUSION_KEYS: [&str; 3] = ["ignore", "exclude_modules", "modules_to_not_convert"];

#[derive(Clone, Debug)]
pub(crate) struct DeclaredFormats {
    /// The format of attention's and the MLPs' projections.
    pub(crate) linear: Format,
    /// The format of embeddings, routers and the LM head.
    pub(crate) plain: Format,
    /// The routed experts' format, where DeepSeek-V4 gives them their own.
    experts: Option<Format>,
    /// Matches the projections that are plain all the same. Most four-bit checkpoints quantise only their experts.
    excluded: Option<Regex>,
    /// Whether activations are to be FP8 with scales that are powers of two, as from DeepSeek-V3.1 on.
    pub(crate) has_ue8m0_activations: bool,
    /// Whether those of NVFP4 weights are to be NVFP4 too.
    has_nvfp4_activations: bool,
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
        let unquantised = Self {
            linear: plain,
            plain,
            experts: None,
            excluded: None,
            has_ue8m0_activations: false,
            has_nvfp4_activations: false,
        };
        let Some(section) = section else { return Ok(unquantised) };
        let linear = quantised_format(&section)?;
        Ok(Self {
            linear,
            plain,
            experts: expert_format(config, &section)?,
            excluded: if linear.is_four_bit() { exclusions(&section)? } else { None },
            has_ue8m0_activations: section.optional::<String>("scale_fmt")?.as_deref() == Some("ue8m0"),
            has_nvfp4_activations: has_nvfp4_activations(&section)?,
        })
    }

    /// Whether the activations of such a weight are declared in the format that a block-scaled MMA pairs with it.
    pub(crate) fn has_microscaled_activations(&self, weight: Format) -> bool {
        match weight {
            Format::Fp8Block | Format::Mxfp4 => self.has_ue8m0_activations,
            Format::Nvfp4 => self.has_nvfp4_activations,
            Format::Fp8Row | Format::Int4 | Format::Bf16 | Format::F16 | Format::F32 => false,
        }
    }

    pub(crate) fn of_projection(&self, module: &str) -> Format {
        match self.experts {
            Some(format) if module.contains(".experts.") => format,
            _ if self.excluded.as_ref().is_some_and(|excluded| excluded.is_match(module)) => self.plain,
            _ => self.linear,
        }
    }
}

fn expert_format(config: &Config, section: &Config) -> Result<Option<Format>> {
    if section.optional::<String>("moe_quant_algo")?.is_some() {
        section.only("moe_quant_algo", "NVFP4")?;
        return in_groups(section, Format::Nvfp4).map(Some);
    }
    match config.optional::<String>("expert_dtype")?.as_deref() {
        Some("fp4") => Ok(Some(Format::Mxfp4)),
        Some("fp8") | None => Ok(None),
        Some(other) => {
            Err(config.error("expert_dtype", format!("is {other:?}, but only fp4 and fp8 are served")).into())
        }
    }
}

/// ModelOpt's NVFP4 always has them. compressed-tensors leaves them out of a scheme for weights alone.
fn has_nvfp4_activations(section: &Config) -> Result<bool> {
    let Some(groups) = section.section("config_groups")? else {
        return Ok(section.optional::<String>("quant_method")?.as_deref() != Some("compressed-tensors"));
    };
    for name in groups.keys() {
        let Some(group) = groups.section(name)? else { continue };
        let bits = |part| -> Result<Option<usize>> {
            Ok(group.section(part)?.map(|scheme| scheme.optional("num_bits")).transpose()?.flatten())
        };
        if bits("weights")? == Some(4) && bits("input_activations")? != Some(4) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// An entry is `re:` and a regular expression, or else a module's name, in which `*` stands for anything.
fn exclusions(section: &Config) -> Result<Option<Regex>> {
    for key in EXCLUSION_KEYS {
        let Some(entries) = section.optional::<Vec<String>>(key)?.filter(|list| !list.is_empty()) else { continue };
        let pattern = |entry: &String| match entry.strip_prefix("re:") {
            Some(pattern) => pattern.into(),
            None => regex::escape(entry).replace(r"\*", ".*") + r"(\.|$)",
        };
        let any = Regex::new(&format!("^({})", Vec::from_iter(entries.iter().map(pattern)).join("|")));
        let unreadable =
            |_| section.error(key, "has a regular expression that cannot be read; list the modules by name");
        return Ok(Some(any.map_err(unreadable)?));
    }
    Ok(None)
}

fn quantised_format(section: &Config) -> Result<Format> {
    let method: Option<String> = section.optional("quant_method")?;
    match method.as_deref() {
        Some("fp8") => {
            if section.optional::<String>("fmt")?.is_some_and(|name| name != "float8_e4m3fn") {
                section.only("fmt", "e4m3")?;
            }
            section.only("weight_block_size", [SCALE_BLOCK; 2])?;
            let block: Option<[usize; 2]> = section.optional("weight_block_size")?;
            Ok(if block.is_some() { Format::Fp8Block } else { Format::Fp8Row })
        }
        Some("mxfp4") => Ok(Format::Mxfp4),
        Some("compressed-tensors") => compressed_tensors_format(section),
        Some("modelopt" | "modelopt_fp4") | None => match section.required::<String>("quant_algo")?.as_str() {
            "FP8" => Ok(Format::Fp8Row),
            "NVFP4" => in_groups(section, Format::Nvfp4),
            other => {
                Err(section.error("quant_algo", format!("is {other:?}, but only FP8 and NVFP4 are served")).into())
            }
        },
        Some(other) => {
            let problem = format!("is {other:?}, but only fp8, mxfp4, compressed-tensors and modelopt are served");
            Err(section.error("quant_method", problem).into())
        }
    }
}

fn in_groups(section: &Config, format: Format) -> Result<Format> {
    section.only("group_size", format.group_size())?;
    Ok(format)
}

fn compressed_tensors_format(section: &Config) -> Result<Format> {
    if section.section("transform_config")?.is_some_and(|transforms| transforms.keys().next().is_some()) {
        return Err(section.error("transform_config", "rotates activations, which is not served").into());
    }
    let mut formats = Vec::new();
    if let Some(groups) = section.section("config_groups")? {
        for name in groups.keys() {
            let Some(group) = groups.section(name)? else { continue };
            formats.extend(group.section("weights")?.as_ref().map(scheme_format).transpose()?);
        }
    }
    // Where schemes are mixed, the narrowest is the experts', and so most of the model's.
    let format = formats.into_iter().max_by_key(|&format| (format.is_four_bit(), format == Format::Fp8Block));
    Ok(format.ok_or_else(|| section.error("config_groups", "names no quantised weights"))?)
}

fn scheme_format(weights: &Config) -> Result<Format> {
    weights.only("symmetric", true)?;
    weights.only("block_structure", [SCALE_BLOCK; 2])?;
    let kind = weights.optional::<String>("type")?.unwrap_or("float".into());
    match (kind.as_str(), weights.optional("num_bits")?.unwrap_or(8usize)) {
        ("float", 8) => match weights.required::<String>("strategy")?.as_str() {
            "tensor" | "channel" => Ok(Format::Fp8Row),
            "block" => Ok(Format::Fp8Block),
            other => {
                let problem = format!("is {other:?}, but only tensor, channel and block are served");
                Err(weights.error("strategy", problem).into())
            }
        },
        ("float", 4) => in_groups(weights, Format::Nvfp4),
        ("int", 4) => in_groups(weights, Format::Int4),
        (kind, bits) => {
            let problem = format!("is {kind:?} of {bits} bits, but only FP8, NVFP4 and INT4 are served");
            Err(weights.error("type", problem).into())
        }
    }
}
