//! All that a plan follows from.

use std::fmt;
use std::time::Duration;

use octavo_ops::Program;

use crate::{Backend, Card, TunedConfig};

#[derive(Clone, Copy, Debug)]
pub struct PlanInputs<'a> {
    pub card: &'a Card,
    pub program: &'a Program,
    /// `--max-num-batched-tokens`.
    pub step_tokens: usize,
    pub options: &'a PlanOptions,
}

/// What the user has asked for, and what start-up has found out about the machine.
#[derive(Clone, Debug, Default)]
pub struct PlanOptions {
    /// The back end that runs every MoE layer at every size.
    pub forced: Option<Override>,
    /// Back ends that may run dense layers only.
    pub not_for_experts: Vec<Override>,
    /// Back ends that may run nothing.
    pub not_at_all: Vec<Override>,
    /// Outranks the built-in configs.
    pub tuned: Option<TunedConfig>,
    /// How long a first start may measure what no config has tuned for this card.
    pub tune_limit: Duration,
    /// What a first start has measured. It ranks between `tuned` and the built-in configs.
    pub measured: Option<TunedConfig>,
    pub batch_invariant: bool,
    pub fp8_kv_cache: bool,
    /// A kernel that fails its check, or has none, ends start-up, even where another could stand in.
    pub strict_kernels: bool,
    /// Why the ranks cannot use the custom all-reduce, which leaves the collectives to NCCL.
    pub no_custom_all_reduce: Option<String>,
    /// Several ranks run on one card, which the plan's [`Card`] is one share of.
    pub ranks_share_cards: bool,
    /// The kernels that have failed their checks so far, on any rank.
    pub faults: Vec<Fault>,
}

impl PlanOptions {
    pub(crate) fn fault(&self, family: KernelFamily) -> Option<&Fault> {
        self.faults.iter().find(|fault| fault.family == family)
    }
}

/// A flag or variable that forces a GEMM back end, or rules one out.
#[derive(Clone, Debug, PartialEq)]
pub struct Override {
    pub backend: Backend,
    /// The flag or variable, as the user wrote it.
    pub by: String,
}

/// Kernels that others can stand in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum KernelFamily {
    Gemm(Backend),
    HopperAttention,
    CustomAllReduce,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Fault {
    pub family: KernelFamily,
    /// The check that failed, and how.
    pub reason: String,
}

impl fmt::Display for KernelFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm(backend) => backend.fmt(f),
            Self::HopperAttention => f.write_str("hopper-attention"),
            Self::CustomAllReduce => f.write_str("custom-all-reduce"),
        }
    }
}
