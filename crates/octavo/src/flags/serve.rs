//! All the flags of `octavo serve` that act. `vllm` has a verdict on the others.

use std::path::PathBuf;
use std::time::Duration;

use octavo_model::Layout;

use super::api::ApiArgs;
use super::capacity::CapacityArgs;
use super::device::{Device, DeviceArgs};
use super::kernels::KernelArgs;
use super::kv_events::KvEventArgs;
use super::kv_transfer::KvTransferArgs;
use super::mesh::MeshArgs;
use super::model::{HubArgs, ShapeArgs};
use super::nodes::{CommArgs, NodeArgs};
use super::speculation::Drafts;
use super::text::TextArgs;
use crate::logging::LogArgs;

const DEFAULT_MODEL: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

#[derive(clap::Args)]
#[command(after_help = "Other flags of `vllm serve` are either accepted with a line in the log or refused by name;
--dry-run shows which. SGLang's common flags are read too.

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
    /// Check the flags and the model's small files, and list every problem; needs no GPU and fetches no weights
    #[arg(long)]
    pub(crate) dry_run: bool,
    #[command(flatten)]
    pub(crate) hub: HubArgs,
    #[command(flatten)]
    pub(crate) files: FileArgs,
    #[command(flatten)]
    pub(crate) device: DeviceArgs,
    #[command(flatten)]
    pub(crate) shape: ShapeArgs,
    #[command(flatten)]
    mesh: MeshArgs,
    #[command(flatten)]
    pub(crate) capacity: CapacityArgs,
    #[command(flatten)]
    pub(crate) engine: EngineArgs,
    #[command(flatten)]
    pub(crate) kv_events: KvEventArgs,
    #[command(flatten)]
    pub(crate) kv_transfer: KvTransferArgs,
    #[command(flatten)]
    pub(crate) comm: CommArgs,
    #[command(flatten)]
    pub(crate) nodes: NodeArgs,
    #[command(flatten)]
    pub(crate) kernels: KernelArgs,
    #[command(flatten)]
    pub(crate) text: TextArgs,
    #[command(flatten)]
    pub(crate) api: ApiArgs,
    #[command(flatten)]
    pub(crate) log: LogArgs,
}

impl ServeArgs {
    pub(crate) fn model(&self) -> &str {
        self.model.as_deref().unwrap_or(&self.model_tag)
    }

    pub(crate) fn layout(&self, drafts: Drafts) -> Layout {
        let layout = self.shape.layout(drafts);
        Layout { mesh: self.mesh.extend(layout.mesh), ..layout }
    }

    /// The name and revision of the tokenizer, unless it is that of the model's own snapshot.
    pub(crate) fn other_tokenizer(&self) -> Option<(&str, Option<&str>)> {
        let model = (self.model(), self.hub.revision.as_deref());
        let tokenizer = match (self.files.tokenizer.as_deref(), self.files.tokenizer_revision.as_deref()) {
            (None, None) => model,
            (name, revision) => (name.unwrap_or(self.model()), revision),
        };
        (tokenizer != model).then_some(tokenizer)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Files")]
pub(crate) struct FileArgs {
    /// Take the tokenizer and chat template from this folder or id
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<String>,
    /// A branch, tag or commit of the tokenizer
    #[arg(long, value_name = "REVISION")]
    tokenizer_revision: Option<String>,
    /// Stop unless the checkpoint is quantised so; octavo never quantises weights itself
    #[arg(short, long, value_name = "METHOD", value_parser = ["fp8", "compressed-tensors", "modelopt", "modelopt_fp4", "mxfp4"])]
    pub(crate) quantization: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Scheduling")]
pub(crate) struct EngineArgs {
    /// Reuse the KV cache of earlier prompts, as is the default
    #[arg(long, hide = true)]
    enable_prefix_caching: bool,
    /// Compute every prompt afresh
    #[arg(long)]
    pub(crate) no_enable_prefix_caching: bool,
    /// Start data-parallel ranks' prompts together, as is the default
    #[arg(long, hide = true)]
    enable_prefill_hold: bool,
    /// Under --data-parallel-size, start each prompt at once, for an earlier first token and less throughput
    #[arg(long)]
    pub(crate) no_enable_prefill_hold: bool,
    /// A step that takes longer ends the server [default: 60 on a GPU, 600 on the CPU]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    step_timeout: Option<u32>,
}

impl EngineArgs {
    pub(crate) fn step_deadline(&self, device: Device) -> Duration {
        Duration::from_secs(self.step_timeout.unwrap_or(device.defaults().step_timeout_s).into())
    }
}
