//! The flags that `plan` and `tune` share with `serve`.

use anyhow::{Result, ensure};
use octavo_checkpoint::{Files, locate};
use octavo_model::{Layout, Model};
use octavo_ops::Program;
use octavo_resolver::PlanOptions;

use super::args::{ContextLength, context_length, count_up_to, share, size, step_tokens};
use super::command_line::Findings;
use super::device::{Device, GPU_MEMORY_UTILIZATION};
use super::moe::MoeArgs;
use super::speculation::SpeculationArgs;
use super::variables::Variables;

/// What decides the shapes that one GPU runs.
#[derive(clap::Args)]
pub(crate) struct RankArgs {
    /// A folder or a Hugging Face id; only its config.json is read
    model: String,
    /// A branch, tag or commit of the model [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// The GPUs that share the model [short: -tp]
    #[arg(long, value_name = "RANKS", default_value_t = 1, value_parser = count_up_to(256))]
    tensor_parallel_size: usize,
    /// Give each rank whole experts, in place of a slice of every expert [short: -ep]
    #[arg(long)]
    enable_expert_parallel: bool,
    /// Tokens in one step
    #[arg(long, value_name = "TOKENS", default_value_t = Device::Gpu.defaults().step_tokens, value_parser = step_tokens)]
    max_num_batched_tokens: usize,
    #[command(flatten)]
    speculation: SpeculationArgs,
}

/// The first GPU's share of a model, which is never smaller than another's.
pub(crate) struct Rank {
    pub(crate) program: Program,
    pub(crate) step_tokens: usize,
    draft_tokens: usize,
    context_tokens: usize,
}

impl RankArgs {
    pub(crate) fn open(&self) -> Result<Rank> {
        self.open_among(self.tensor_parallel_size)
    }

    /// As if `--tensor-parallel-size` were `ranks`.
    pub(crate) fn open_among(&self, ranks: usize) -> Result<Rank> {
        self.open_rank(0, ranks)
    }

    /// The last GPU's share. Its layers differ where the first has a shared expert to itself, or more of the vocabulary.
    pub(crate) fn open_last(&self) -> Result<Rank> {
        self.open_rank(self.tensor_parallel_size - 1, self.tensor_parallel_size)
    }

    fn open_rank(&self, index: usize, ranks: usize) -> Result<Rank> {
        let draft_tokens = heeding(|findings| self.speculation.draft_tokens(findings))?;
        let model = Model::open(&locate(&self.model, self.revision.as_deref(), Files::Config)?)?;
        let expert_parallel = self.enable_expert_parallel;
        let program = model.program(Layout { ranks, expert_parallel, draft: draft_tokens > 0 }, index)?;
        let (step_tokens, context_tokens) = (self.max_num_batched_tokens, model.context_tokens());
        Ok(Rank { program, step_tokens, draft_tokens, context_tokens })
    }
}

/// What decides a GPU's kernels and memory besides.
#[derive(clap::Args)]
pub(crate) struct LimitArgs {
    /// Prompt and output together, such as 16K; `auto` is the model's, or what the KV cache holds
    #[arg(long, value_name = "TOKENS", default_value = "auto", value_parser = context_length)]
    max_model_len: ContextLength,
    /// Requests that run at once
    #[arg(long, value_name = "COUNT", default_value_t = Device::Gpu.defaults().max_num_seqs, value_parser = count_up_to(1 << 14))]
    max_num_seqs: usize,
    /// The share of each GPU's memory to fill
    #[arg(long, value_name = "SHARE", default_value_t = GPU_MEMORY_UTILIZATION, value_parser = share)]
    gpu_memory_utilization: f64,
    /// The KV cache's size on each GPU, such as 8G [default: from the free memory]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    kv_cache_memory_bytes: Option<usize>,
    #[command(flatten)]
    moe: MoeArgs,
}

impl LimitArgs {
    pub(crate) fn options(&self) -> Result<PlanOptions> {
        heeding(|findings| self.moe.options(&mut Variables::of_process(), findings))
    }

    /// The context that the KV cache must hold, if one was asked for.
    pub(crate) fn context_tokens(&self) -> Option<usize> {
        match self.max_model_len {
            ContextLength::Auto => None,
            ContextLength::Tokens(tokens) => Some(tokens),
        }
    }

    pub(crate) fn settings(&self, rank: &Rank) -> Result<octavo_cuda::GpuSettings> {
        let (most, context_tokens) = (rank.context_tokens, self.context_tokens().unwrap_or(rank.context_tokens));
        ensure!(context_tokens <= most, "--max-model-len is {context_tokens}, but the model takes at most {most}");
        Ok(octavo_cuda::GpuSettings {
            device: 0,
            max_num_seqs: self.max_num_seqs,
            step_tokens: rank.step_tokens,
            context_tokens,
            draft_tokens: rank.draft_tokens,
            memory_utilization: self.gpu_memory_utilization,
            kv_cache_bytes: self.kv_cache_memory_bytes,
        })
    }
}

/// Logs the notes, and fails on the problems.
fn heeding<T>(read: impl FnOnce(&mut Findings) -> T) -> Result<T> {
    let mut findings = Findings::default();
    let value = read(&mut findings);
    findings.notes.iter().for_each(|note| tracing::warn!("{note}"));
    ensure!(findings.problems.is_empty(), findings.problems.join("; "));
    Ok(value)
}
