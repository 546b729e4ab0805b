//! How much a device holds: the context, the batch and the KV cache.

use anyhow::{Result, ensure};
use octavo_cuda::GpuSettings;
use octavo_model::Model;

use super::device::Device;
use super::model::ShapeArgs;
use super::values::{count_up_to, gibibytes, share, size};

const GPU_MEMORY_UTILIZATION: f64 = 0.92;

#[derive(clap::Args)]
#[command(next_help_heading = "Scheduling")]
pub(crate) struct CapacityArgs {
    /// Prompt and output together, such as 16K; `auto` is the model's, or what the KV cache holds
    #[arg(long, value_name = "TOKENS", default_value = "auto", value_parser = context_length)]
    max_model_len: ContextLength,
    /// Requests that run at once [default: 256 on a GPU, 16 on the CPU]
    #[arg(long, value_name = "COUNT", value_parser = count_up_to(1 << 14))]
    max_num_seqs: Option<usize>,
    /// The share of each GPU's memory to fill [default: 0.92]
    #[arg(long, help_heading = "Devices", alias = "device-memory-utilization", value_name = "SHARE", value_parser = share)]
    pub(crate) gpu_memory_utilization: Option<f64>,
    /// The KV cache's size on each device, such as 8G [default: from the free memory]
    #[arg(long, help_heading = "Devices", value_name = "BYTES", value_parser = size)]
    pub(crate) kv_cache_memory_bytes: Option<usize>,
    /// Use no CUDA graphs if NCCL joins the ranks, in case it hangs in them; otherwise it has no effect
    #[arg(long, help_heading = "Devices")]
    pub(crate) enforce_eager: bool,
    /// Host memory that keeps what the KV cache evicts, for all tensor-parallel ranks together; 0 is off
    #[arg(long = "kv-offloading-size", help_heading = "Devices", value_name = "GIB", default_value = "0", value_parser = gibibytes)]
    pub(crate) offload_bytes: usize,
}

/// A number of tokens, or none for `auto`.
#[derive(Clone, Copy)]
struct ContextLength(Option<usize>);

fn context_length(text: &str) -> Result<ContextLength, &'static str> {
    Ok(ContextLength(if matches!(text, "auto" | "-1") { None } else { Some(size(text)?) }))
}

/// The sizes that the flags ask for, with the defaults of the device and the model filled in.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) max_num_seqs: usize,
    pub(crate) step_tokens: usize,
    pub(crate) context_tokens: usize,
    pub(crate) draft_tokens: usize,
}

impl CapacityArgs {
    /// The context that the KV cache must hold. None lets the context shrink to what it does hold.
    pub(crate) fn max_model_len(&self) -> Option<usize> {
        self.max_model_len.0
    }

    pub(crate) fn check_context(&self, model: &Model) -> Result<()> {
        let most = model.context_tokens();
        let asked = self.max_model_len().unwrap_or(most);
        ensure!(asked <= most, "--max-model-len is {asked}, but the model takes at most {most}");
        Ok(())
    }

    pub(crate) fn sizes(&self, device: Device, model: &Model, shape: &ShapeArgs, draft_tokens: usize) -> Sizes {
        Sizes {
            max_num_seqs: self.max_num_seqs.unwrap_or(device.defaults().max_num_seqs),
            step_tokens: shape.step_tokens(device),
            context_tokens: self.max_model_len().unwrap_or(model.context_tokens()),
            draft_tokens,
        }
    }

    pub(crate) fn gpu_settings(&self, sizes: Sizes) -> GpuSettings {
        let Sizes { max_num_seqs, step_tokens, context_tokens, draft_tokens } = sizes;
        GpuSettings {
            max_num_seqs,
            step_tokens,
            context_tokens,
            draft_tokens,
            memory_utilization: self.gpu_memory_utilization.unwrap_or(GPU_MEMORY_UTILIZATION),
            kv_cache_bytes: self.kv_cache_memory_bytes,
            enforce_eager: self.enforce_eager,
            offload_bytes: self.offload_bytes,
        }
    }
}
