//! The flags of `octavo serve` that act.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use clap::builder::RangedU64ValueParser;

use super::api::ApiArgs;
use super::device::DeviceKind;
use super::moe::MoeArgs;
use super::nodes::NodeArgs;
use super::speculation::SpeculationArgs;
use super::text::TextArgs;
use crate::logging::LogArgs;

const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

#[derive(clap::Args)]
#[command(after_help = "Other flags of `vllm serve` are either accepted with a line in the log or refused by name;
--dry-run shows which.

Examples:
  octavo serve
  octavo serve ./my-checkpoint --host 0.0.0.0 --api-key \"$KEY\"
  octavo serve ./my-deepseek --max-model-len 32K --speculative-config '{\"method\":\"mtp\"}'")]
pub(crate) struct ServeArgs {
    /// A folder or a Hugging Face id
    #[arg(value_name = "MODEL", default_value = DEFAULT_MODEL)]
    model_tag: String,
    /// The same as MODEL
    #[arg(long, hide = true)]
    model: Option<String>,
    /// Read flags from a YAML file of `flag: value` lines; the command line outranks it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Check the flags and list every problem, with no GPU and no download
    #[arg(long)]
    pub(super) dry_run: bool,
    #[command(flatten)]
    pub(super) files: FileArgs,
    #[command(flatten)]
    pub(super) device: DeviceArgs,
    #[command(flatten)]
    pub(super) nodes: NodeArgs,
    #[command(flatten)]
    pub(super) moe: MoeArgs,
    #[command(flatten)]
    pub(super) engine: EngineArgs,
    #[command(flatten)]
    pub(super) speculation: SpeculationArgs,
    #[command(flatten)]
    pub(super) text: TextArgs,
    #[command(flatten)]
    pub(super) api: ApiArgs,
    #[command(flatten)]
    pub(super) log: LogArgs,
}

impl ServeArgs {
    pub(super) fn model(&self) -> &str {
        self.model.as_deref().unwrap_or(&self.model_tag)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Files")]
pub(super) struct FileArgs {
    /// A branch, tag or commit of the model [default: main]
    #[arg(long)]
    pub(super) revision: Option<String>,
    /// Take the tokenizer and chat template from this folder or id
    #[arg(long, value_name = "MODEL")]
    pub(super) tokenizer: Option<String>,
    /// A branch, tag or commit of the tokenizer
    #[arg(long, value_name = "REVISION")]
    pub(super) tokenizer_revision: Option<String>,
    /// Where downloads are kept [default: Hugging Face's cache]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,
    /// A Hugging Face token, in place of HF_TOKEN
    #[arg(long, value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Stop unless the checkpoint is FP8; octavo never quantises weights itself
    #[arg(short, long, value_name = "METHOD", value_parser = ["fp8", "compressed-tensors", "modelopt"])]
    pub(super) quantization: Option<String>,
}

impl FileArgs {
    /// Hands the flags that stand for Hugging Face's variables to the downloader. Call it before any thread starts.
    pub(super) fn export(&self) {
        let token = self.hf_token.as_deref().map(OsStr::new);
        for (name, value) in [("HF_HUB_CACHE", self.download_dir.as_deref().map(Path::as_os_str)), ("HF_TOKEN", token)]
        {
            if let Some(value) = value {
                // SAFETY: the process has one thread.
                unsafe { std::env::set_var(name, value) };
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Dtype {
    Auto,
    Bfloat16,
    #[value(alias = "half", hide = true)]
    Float16,
    #[value(alias = "float")]
    Float32,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Devices")]
pub(super) struct DeviceArgs {
    /// `auto` takes the GPU if there is one
    #[arg(long, default_value = "auto")]
    pub(super) device: DeviceKind,
    /// The card of each of this node's ranks, such as 0,1; a card may repeat [default: the first ones]
    #[arg(long, visible_alias = "device-ids", value_name = "CARDS", value_delimiter = ',')]
    pub(super) devices: Vec<usize>,
    /// The precision of activations; float32 runs on the CPU
    #[arg(long, default_value = "auto")]
    pub(super) dtype: Dtype,
    /// Spread the model over this many ranks, counting those of all nodes [short: -tp]
    #[arg(long, value_name = "RANKS", default_value_t = 1, value_parser = count_up_to(256))]
    pub(super) tensor_parallel_size: usize,
    /// Give each rank whole experts, in place of a slice of every expert [short: -ep]
    #[arg(long)]
    pub(super) enable_expert_parallel: bool,
    /// Leave all traffic between GPUs to NCCL
    #[arg(long)]
    pub(super) disable_custom_all_reduce: bool,
    /// The share of each GPU's memory to fill [default: 0.92]
    #[arg(long, alias = "device-memory-utilization", value_name = "SHARE", value_parser = share)]
    pub(super) gpu_memory_utilization: Option<f64>,
    /// The KV cache's size on each device, such as 8G [default: from the free memory]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    pub(super) kv_cache_memory_bytes: Option<usize>,
    /// Give a request the same bits whatever else is running
    #[arg(long)]
    pub(super) batch_invariant: bool,
    /// Stop if a GPU kernel fails the start-up check, even where another could stand in
    #[arg(long)]
    pub(super) strict_kernels: bool,
}

#[derive(Clone, Copy)]
pub(super) enum ContextLength {
    /// The model's, or as much of it as the KV cache holds.
    Auto,
    Tokens(usize),
}

#[derive(clap::Args)]
#[command(next_help_heading = "Scheduling")]
pub(super) struct EngineArgs {
    /// Prompt and output together, such as 16K; `auto` is the model's, or what the KV cache holds
    #[arg(long, value_name = "TOKENS", default_value = "auto", value_parser = context_length)]
    pub(super) max_model_len: ContextLength,
    /// Requests that run at once [default: 256 on a GPU, 16 on the CPU]
    #[arg(long, value_name = "COUNT", value_parser = count_up_to(1 << 14))]
    pub(super) max_num_seqs: Option<usize>,
    /// Tokens in one step [default: 8192 on a GPU, 512 on the CPU]
    #[arg(long, value_name = "TOKENS", value_parser = step_tokens)]
    pub(super) max_num_batched_tokens: Option<usize>,
    /// The default
    #[arg(long, hide = true)]
    enable_prefix_caching: bool,
    /// Compute every prompt afresh
    #[arg(long)]
    pub(super) no_enable_prefix_caching: bool,
    /// A step that takes longer ends the server [default: 60 on a GPU, 600 on the CPU]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) step_timeout: Option<u32>,
}

pub(super) fn count_up_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

/// A positive number with vLLM's suffixes: `k`, `m` and `g` are powers of 1,000, and their capitals of 1,024.
pub(super) fn size(text: &str) -> Result<usize, &'static str> {
    let units = [('k', 1e3), ('m', 1e6), ('g', 1e9), ('K', 1024.0), ('M', 1048576.0), ('G', 1073741824.0)];
    let suffixed =
        units.into_iter().find_map(|(suffix, unit)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit));
    let value = suffixed.or_else(|| text.parse().ok().filter(|value: &f64| value.fract() == 0.0));
    let value = value.filter(|value| (1.0..1e15).contains(value));
    Ok(value.ok_or("expected a whole number above zero, such as 4096, 4K or 1.5G")?.round() as usize)
}

pub(super) fn step_tokens(text: &str) -> Result<usize, &'static str> {
    Some(size(text)?).filter(|&tokens| tokens <= 1 << 18).ok_or("a step holds at most 262144 tokens")
}

pub(super) fn context_length(text: &str) -> Result<ContextLength, &'static str> {
    if matches!(text, "auto" | "-1") { Ok(ContextLength::Auto) } else { size(text).map(ContextLength::Tokens) }
}

pub(super) fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0).ok_or("expected a number above 0 and at most 1")
}

#[cfg(test)]
mod tests {
    use super::size;

    #[test]
    fn sizes_read_as_vllm_reads_them() {
        let read = ["1", "1k", "1K", "25.6k", "8G", "1e3"].map(|text| size(text).unwrap());
        assert_eq!(read, [1, 1000, 1024, 25600, 8 << 30, 1000]);
        for bad in ["", "0", "-4", "1.5", "k", "8GB", "nan", "infK", "1e30"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }
}
