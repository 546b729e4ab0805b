//! What runs each operation at each batch size, and why.

use std::fmt;

use crate::{
    AttentionPlan, AttentionShape, Card, CommPlan, Constant, Constants, Fault, GemmConfig, GemmPlan, GemmProblem,
};

/// The source of whatever no tuned config has measured.
pub(crate) const RULE_OF_THUMB: &str = "rule of thumb";

/// The log prints the same value that the executor runs, so the two cannot disagree.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    pub card: Card,
    pub gemms: Vec<GemmPlan>,
    pub attention: Vec<AttentionPlan>,
    /// Absent for a single rank.
    pub comm: Option<CommPlan>,
    pub constants: Constants,
    /// Where each of [`Constant::ALL`] comes from.
    pub constant_sources: Vec<String>,
    /// No sum's order depends on the batch.
    pub batch_invariant: bool,
    /// Keys and values are kept as E4M3.
    pub fp8_kv_cache: bool,
    /// The kernels that the plan does without, since they failed their checks.
    pub faults: Vec<Fault>,
    /// What else the user should know.
    pub notes: Vec<String>,
}

/// The choice for the batch sizes above the previous range's, and up to `max_tokens`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BatchRange<Config> {
    pub max_tokens: usize,
    pub choice: Config,
    /// A tuned config, or the rule of thumb.
    pub source: String,
}

impl<Config> BatchRange<Config> {
    pub fn is_guessed(&self) -> bool {
        self.source == RULE_OF_THUMB
    }
}

/// The kernel that runs an operation, for the batch sizes up to `max_tokens` that no earlier one takes.
#[derive(Clone, Debug, PartialEq)]
pub struct PlannedKernel {
    pub operation: String,
    pub kernel: String,
    pub max_tokens: usize,
}

/// A number that the plan has fixed, such as the KV splits of decode attention.
#[derive(Clone, Debug, PartialEq)]
pub struct PlannedSetting {
    pub operation: String,
    pub name: &'static str,
    pub value: usize,
    pub max_tokens: usize,
}

impl Plan {
    /// # Panics
    /// If the problem is not one of the program's, or the batch is larger than a step.
    pub fn choice(&self, problem: &GemmProblem, tokens: usize) -> GemmConfig {
        let planned = self.gemms.iter().find(|planned| planned.problem == *problem).expect("the GEMM was planned");
        choice_at(&planned.ranges, tokens)
    }

    /// # Panics
    /// If the program has no attention of that shape.
    pub fn attention(&self, shape: AttentionShape) -> &AttentionPlan {
        self.attention.iter().find(|planned| planned.problem.shape == shape).expect("the attention was planned")
    }

    /// The model's own MoE layers; an MTP layer's may differ.
    pub fn experts(&self) -> Option<&GemmPlan> {
        self.gemms.iter().find(|planned| planned.problem.is_experts())
    }

    /// Each constant with its value and source.
    pub fn constants(&self) -> impl Iterator<Item = (Constant, usize, &str)> {
        let sources = Constant::ALL.into_iter().zip(&self.constant_sources);
        sources.map(|(constant, source)| (constant, self.constants[constant], source.as_str()))
    }

    /// Every kernel choice as a flat list, for metrics.
    pub fn kernels(&self) -> Vec<PlannedKernel> {
        let gemms = self.gemms.iter().flat_map(GemmPlan::kernels);
        let attention = self.attention.iter().flat_map(AttentionPlan::kernels);
        gemms.chain(attention).chain(self.comm.iter().flat_map(|comm| comm.kernels(self.max_tokens()))).collect()
    }

    /// Attention's settings and the constants as a flat list, for metrics.
    pub fn settings(&self) -> Vec<PlannedSetting> {
        let constants = self.constants().map(|(constant, value, _)| PlannedSetting {
            operation: "constants".into(),
            name: constant.name(),
            value,
            max_tokens: self.max_tokens(),
        });
        self.attention.iter().flat_map(|attention| attention.settings(&self.card)).chain(constants).collect()
    }

    fn max_tokens(&self) -> usize {
        self.gemms.iter().flat_map(|gemm| &gemm.ranges).map(|range| range.max_tokens).max().unwrap_or(0)
    }
}

/// The powers of two at which ranges end, for batches of up to `most` tokens.
pub(crate) fn range_ends(most: usize) -> impl Iterator<Item = usize> {
    (0..=most.next_power_of_two().ilog2()).map(|exponent| 1 << exponent)
}

pub(crate) fn choice_at<Config: Copy>(ranges: &[BatchRange<Config>], tokens: usize) -> Config {
    ranges.iter().find(|range| tokens <= range.max_tokens).expect("the batch fits a step").choice
}

/// The last of each run of neighbouring ranges whose choices have the same `key`.
pub(crate) fn runs<Config, Key: PartialEq>(
    ranges: &[BatchRange<Config>],
    key: impl Fn(&Config) -> Key,
) -> impl Iterator<Item = &BatchRange<Config>> {
    ranges.chunk_by(move |a, b| key(&a.choice) == key(&b.choice)).filter_map(<[_]>::last)
}

/// The ranges' distinct sources, as one phrase.
pub(crate) fn sources<Config>(ranges: &[BatchRange<Config>]) -> String {
    let mut sources = Vec::from_iter(ranges.iter().map(|range| range.source.as_str()));
    sources.sort_unstable();
    sources.dedup();
    sources.join("; ")
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel plan for {}", self.card)?;
        self.gemms.iter().try_for_each(|gemm| write!(f, "{gemm}"))?;
        self.attention.iter().try_for_each(|attention| attention.print(f, &self.card, self.batch_invariant))?;
        self.comm.iter().try_for_each(|comm| write!(f, "{comm}"))?;
        for same_source in Vec::from_iter(self.constants()).chunk_by(|a, b| a.2 == b.2) {
            let values = same_source.iter().map(|(constant, value, _)| format!("{} {value}", constant.name()));
            writeln!(f, "  constants: {} ({})", Vec::from_iter(values).join(", "), same_source[0].2)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "  {note}"))
    }
}
