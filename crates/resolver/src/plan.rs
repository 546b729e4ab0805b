//! What runs each layer at each batch size, and why.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::card::Card;
use crate::gemm::config::{Backend, GemmConfig, GemmProblem};

/// The log prints the same value that the executor runs, so the two cannot disagree.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    pub card: Card,
    pub gemms: Vec<GemmPlan>,
    pub attention: Attention,
    /// No sum's order depends on the batch.
    pub batch_invariant: bool,
    /// Keys and values are kept as E4M3.
    pub fp8_kv_cache: bool,
    /// The kernels that it does without, since they failed their checks.
    pub faults: Vec<Fault>,
    /// What else the user should know.
    pub notes: Vec<String>,
}

/// A family of attention kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Attention {
    /// WGMMA and the copy engine.
    Hopper,
    Portable,
}

/// Kernels that others can stand in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelFamily {
    Gemm(Backend),
    HopperAttention,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub family: KernelFamily,
    /// The check that failed, and how.
    pub reason: String,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GemmPlan {
    pub problem: GemmProblem,
    /// In rising order.
    pub ranges: Vec<BatchRange>,
    /// Each back end that never runs this layer, and why.
    pub unused: Vec<(Backend, String)>,
}

/// The batch sizes above the previous range's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchRange {
    pub max_tokens: usize,
    pub choice: GemmConfig,
    /// Where the choice comes from: a tuned config, or the rule of thumb.
    pub source: String,
}

impl Plan {
    /// # Panics
    /// If the layer is not one of the program's, or the batch is larger than a step.
    pub fn choice(&self, problem: &GemmProblem, tokens: usize) -> GemmConfig {
        let planned = self.gemms.iter().find(|planned| planned.problem == *problem).expect("the layer was planned");
        planned.ranges.iter().find(|range| tokens <= range.max_tokens).expect("the batch fits a step").choice
    }

    /// The model's own expert layers; a draft layer's may differ.
    pub fn experts(&self) -> Option<&GemmPlan> {
        self.gemms.iter().find(|planned| planned.problem.is_experts())
    }
}

impl GemmPlan {
    /// Each back end in turn, with the most tokens that it runs.
    pub fn backends(&self) -> impl Iterator<Item = (usize, Backend)> {
        let runs = self.ranges.chunk_by(|a, b| a.choice.backend == b.choice.backend);
        runs.filter_map(<[_]>::last).map(|range| (range.max_tokens, range.choice.backend))
    }
}

impl Attention {
    pub fn best(card: &Card) -> Self {
        if card.capability == 90 { Self::Hopper } else { Self::Portable }
    }
}

impl fmt::Display for KernelFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm(backend) => backend.fmt(f),
            Self::HopperAttention => f.write_str("hopper-attention"),
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel plan for {}", self.card)?;
        self.gemms.iter().try_for_each(|problem| write!(f, "{problem}"))?;
        self.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}

impl fmt::Display for GemmPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.backends().map(|(tokens, backend)| format!("{backend} up to {tokens}")).collect();
        let mut sources: Vec<_> = self.ranges.iter().map(|range| range.source.as_str()).collect();
        sources.sort_unstable();
        sources.dedup();
        writeln!(f, "  {}: {} tokens ({})", self.problem, sizes.join(", "), sources.join("; "))?;
        self.unused.iter().try_for_each(|(backend, reason)| writeln!(f, "    {backend} is off: {reason}"))
    }
}
