//! Which kernels run GQA and MLA, and how each number of decode rows is split over the SMs.

pub(crate) mod decode;
pub(crate) mod short_prefills;

use std::fmt;

use octavo_ops::{CompressedMqa, Gqa, Mla, Op, Program};
use serde::{Deserialize, Serialize};

use self::decode::{DecodeConfig, MMA_HEADS};
use crate::plan::{self, RULE_OF_THUMB};
use crate::{BatchRange, Card, KernelFamily, PlanError, PlanInputs, PlannedKernel, PlannedSetting, TunedConfig};

/// Under `--batch-invariant`, every step gets the decode kernels that suit this many rows.
const INVARIANT_ROWS: usize = 1024;

/// A family of attention kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AttentionBackend {
    /// WGMMA, and TMA in prefill.
    Hopper,
    /// `mma.sync`, and `cp.async` in prefill.
    Portable,
}

/// The heads that one rank decodes for: under context parallelism, its whole group's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum AttentionShape {
    Gqa {
        heads: usize,
        kv_heads: usize,
        head_dim: usize,
    },
    Mla {
        heads: usize,
    },
    /// Over the tokens that an indexer has selected.
    SparseMla {
        heads: usize,
    },
    /// Over a window and entries.
    CompressedMqa {
        heads: usize,
    },
}

/// Everything but the card and the batch that decides how attention is best run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionProblem {
    pub shape: AttentionShape,
    pub backend: AttentionBackend,
    /// Whether the card has tcgen05, and no check has ruled its kernels out.
    pub has_tcgen05: bool,
    pub fp8_kv_cache: bool,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttentionPlan {
    pub problem: AttentionProblem,
    /// Whether decode loads its tiles by TMA, and not by `cp.async`.
    pub decodes_by_tma: bool,
    /// Whether prefill runs on tcgen05, in place of the back end's own kernel.
    pub prefills_on_tcgen05: bool,
    /// By the number of decode rows, in rising order.
    pub decode: Vec<BatchRange<DecodeConfig>>,
}

impl AttentionBackend {
    pub fn best(card: &Card) -> Self {
        if card.has_wgmma() { Self::Hopper } else { Self::Portable }
    }
}

impl AttentionShape {
    /// DeepSeek's `kv_lora_rank`, `qk_nope_head_dim`, `qk_rope_head_dim` and `v_head_dim`: all that MLA's prefill takes.
    pub const MLA_DIMS: [usize; 4] = [512, 128, 64, 128];
    /// GLM-5's, which run on the kernels of sparse attention alone.
    const WIDE_MLA_DIMS: [usize; 4] = [512, 192, 64, 256];
    pub const INDEX_HEAD_DIM: usize = 128;

    /// Whether MLA's prefill can expand this operation's latents into keys and values.
    pub fn can_expand(op: &Mla) -> bool {
        mla_dims(op) == Self::MLA_DIMS
    }

    pub fn gqa(op: &Gqa) -> Self {
        Self::Gqa { heads: op.heads, kv_heads: op.kv_heads, head_dim: op.head_dim }
    }

    pub fn mla(op: &Mla) -> Self {
        if op.sparse.is_some() { Self::SparseMla { heads: op.heads } } else { Self::Mla { heads: op.heads * op.dcp } }
    }

    pub fn of(op: &Op) -> Option<Self> {
        match op {
            Op::Gqa(op) => Some(Self::gqa(op)),
            Op::Mla(op) => Some(Self::mla(op)),
            Op::CompressedMqa(op) => Some(Self::CompressedMqa { heads: op.heads() }),
            _ => None,
        }
    }

    /// Whether each row attends over a list of its own, on the decode kernels even in a prompt.
    pub fn gathers(self) -> bool {
        matches!(self, Self::SparseMla { .. } | Self::CompressedMqa { .. })
    }

    /// Each distinct shape, in the order of its first use.
    fn all(program: &Program) -> Vec<Self> {
        let mut seen = std::collections::HashSet::new();
        program.all_ops().filter_map(Self::of).filter(|&shape| seen.insert(shape)).collect()
    }
}

impl AttentionProblem {
    /// The rule of thumb's choice for that many decode rows; none if no kernel fits the card.
    pub fn guess(&self, card: &Card, rows: usize, batch_invariant: bool) -> Option<DecodeConfig> {
        self.candidates(card, if batch_invariant { INVARIANT_ROWS } else { rows }).first().copied()
    }
}

pub(crate) fn gqa_refusal(op: &Gqa) -> Option<String> {
    if ![64, 128].contains(&op.head_dim) {
        return Some(format!("attention on a GPU needs a head size of 64 or 128, not {}", op.head_dim));
    }
    if ![64, 128].contains(&op.rotary_dim) {
        return Some(format!("RoPE on a GPU turns 64 or 128 of a head's values, not {}", op.rotary_dim));
    }
    if op.heads > MMA_HEADS * op.kv_heads {
        let group = op.heads / op.kv_heads;
        return Some(format!("attention on a GPU takes up to {MMA_HEADS} heads for each KV head, not {group}"));
    }
    scale_refusal(op.softmax_scale)
}

fn mla_dims(op: &Mla) -> [usize; 4] {
    [op.kv_lora_rank, op.qk_nope_head_dim, op.qk_rope_head_dim, op.v_head_dim]
}

pub(crate) fn mla_refusal(op: &Mla) -> Option<String> {
    let dims = mla_dims(op);
    if op.dcp > 1 && op.heads > 64 {
        return Some(format!("context parallelism on a GPU takes up to 64 heads on each rank, not {}", op.heads));
    }
    if dims != AttentionShape::MLA_DIMS && (op.sparse.is_none() || dims != AttentionShape::WIDE_MLA_DIMS) {
        let names = "kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim and v_head_dim";
        return Some(format!("MLA on a GPU needs {names} of {:?}, not {dims:?}", AttentionShape::MLA_DIMS));
    }
    op.indexer().and_then(|it| indexer_refusal(it.head_weights.width, it.key.width)).or(scale_refusal(op.softmax_scale))
}

pub(crate) fn compressed_refusal(op: &CompressedMqa) -> Option<String> {
    let dims = [op.kv.width, 2 * op.rope_pairs.len()];
    if dims != [512, 64] {
        return Some(format!(
            "compressed attention on a GPU needs head_dim and qk_rope_head_dim of [512, 64], not {dims:?}"
        ));
    }
    op.indexer.and_then(|indexer| indexer_refusal(indexer.head_weights.width, indexer.keys.width))
}

fn indexer_refusal(heads: usize, head_dim: usize) -> Option<String> {
    (head_dim != AttentionShape::INDEX_HEAD_DIM || !heads.is_multiple_of(8) || heads > 64)
        .then(|| format!("an indexer on a GPU needs 8, 16 … 64 heads of 128, not {heads} of {head_dim}"))
}

fn scale_refusal(scale: f32) -> Option<String> {
    (scale <= 0.0).then(|| format!("attention on a GPU needs a positive softmax scale, not {scale}"))
}

pub(crate) fn resolve(inputs: PlanInputs<'_>, configs: &[&TunedConfig]) -> Result<Vec<AttentionPlan>, PlanError> {
    let PlanInputs { card, program, options, .. } = inputs;
    let is_sound = options.fault(KernelFamily::HopperAttention).is_none();
    let backend = if is_sound { AttentionBackend::best(card) } else { AttentionBackend::Portable };
    let has_tcgen05 = is_sound && card.has_tensor_memory();
    let problem = |shape| AttentionProblem { shape, backend, has_tcgen05, fp8_kv_cache: options.fp8_kv_cache };
    let has_tma = is_sound && card.has_tma();
    let shapes = AttentionShape::all(program).into_iter();
    shapes.map(|shape| resolve_problem(inputs, configs, problem(shape), has_tma)).collect()
}

fn resolve_problem(
    inputs: PlanInputs<'_>,
    configs: &[&TunedConfig],
    problem: AttentionProblem,
    has_tma: bool,
) -> Result<AttentionPlan, PlanError> {
    let PlanInputs { card, options, .. } = inputs;
    options.tuned.iter().try_for_each(|config| config.check_attention(&problem))?;
    // A config's choices change with the batch, and with them the order of sums.
    let configs = if options.batch_invariant { &[] } else { configs };
    let range = |max_tokens| {
        let tuned = |config: &&TunedConfig| Some((config.decode(card, &problem, max_tokens)?, config.describe(card)));
        let guess = || Some((problem.guess(card, max_tokens, options.batch_invariant)?, RULE_OF_THUMB.into()));
        let (choice, source) = configs.iter().find_map(tuned).or_else(guess)?;
        Some(BatchRange { max_tokens, choice, source })
    };
    // TMA cannot gather single tokens.
    let decodes_by_tma = has_tma && !problem.shape.gathers();
    let has_prefill = !options.batch_invariant && !matches!(problem.shape, AttentionShape::CompressedMqa { .. });
    let prefills_on_tcgen05 = problem.has_tcgen05 && has_prefill;
    match plan::range_ends(inputs.step_tokens).map(range).collect() {
        Some(decode) => Ok(AttentionPlan { problem, decodes_by_tma, prefills_on_tcgen05, decode }),
        None => Err(PlanError(format!("{card} has too little shared memory for {problem}; pass --device cpu"))),
    }
}

impl AttentionPlan {
    /// # Panics
    /// If there are more rows than a step has tokens.
    pub fn decode_config(&self, rows: usize) -> DecodeConfig {
        plan::choice_at(&self.decode, rows)
    }

    pub(crate) fn kernels(&self) -> Vec<PlannedKernel> {
        let AttentionProblem { shape, backend, .. } = self.problem;
        let decode = plan::runs(&self.decode, |config| config.kernel).map(|range| PlannedKernel {
            operation: format!("decode {shape}"),
            kernel: format!("{backend} {}", range.choice.kernel),
            max_tokens: range.max_tokens,
        });
        let prefill = self.decode.last().map(|range| PlannedKernel {
            operation: format!("prefill {shape}"),
            kernel: if self.prefills_on_tcgen05 { "tcgen05".into() } else { backend.to_string() },
            max_tokens: range.max_tokens,
        });
        decode.chain(prefill).collect()
    }

    pub(crate) fn settings(&self, card: &Card) -> Vec<PlannedSetting> {
        let of_range = |range: &BatchRange<DecodeConfig>| {
            let DecodeConfig { stages, merge_warps, .. } = range.choice;
            let kv_splits = self.problem.shape.kv_splits(card, range.choice);
            [("kv_splits", kv_splits), ("stages", stages), ("merge_warps", merge_warps)].map(|(name, value)| {
                let operation = format!("decode {}", self.problem.shape);
                PlannedSetting { operation, name, value, max_tokens: range.max_tokens }
            })
        };
        plan::runs(&self.decode, |&config| config).flat_map(of_range).collect()
    }

    pub(crate) fn print(&self, f: &mut fmt::Formatter<'_>, card: &Card, batch_invariant: bool) -> fmt::Result {
        writeln!(f, "  attention, {} ({})", self.problem, plan::sources(&self.decode))?;
        let prefill = match self.problem.shape {
            _ if batch_invariant => "on the decode kernels",
            AttentionShape::CompressedMqa { .. } => "on the decode kernels",
            AttentionShape::Gqa { .. } => "over the paged KV cache",
            AttentionShape::Mla { .. } => "over keys and values expanded from the latents; decode is absorbed",
            AttentionShape::SparseMla { .. } => {
                "on the decode kernels, but expanded where every token is selected and the heads are DeepSeek's"
            }
        };
        writeln!(f, "    prefill{}: {prefill}", if self.prefills_on_tcgen05 { " on tcgen05" } else { "" })?;
        writeln!(f, "    decode loads by {}", if self.decodes_by_tma { "TMA" } else { "cp.async" })?;
        if let (rows @ 2.., false) = (self.problem.max_fold_rows(), batch_invariant) {
            let kernel = self.problem.folded(self.decode_config(1)).kernel;
            writeln!(f, "    drafts and short prefills: {kernel}, up to {rows} rows to one reading of their context")?;
        }
        for BatchRange { max_tokens, choice, .. } in plan::runs(&self.decode, |&config| config) {
            let DecodeConfig { kernel, stages, merge_warps, .. } = choice;
            let splits = match batch_invariant {
                true => "KV split by each context's length".into(),
                false => format!("{} KV splits", self.problem.shape.kv_splits(card, *choice)),
            };
            let config = format!("{kernel}, {splits}, {stages} stages, merged by {merge_warps} warps");
            writeln!(f, "    decode up to {max_tokens} rows: {config}")?;
        }
        Ok(())
    }
}

impl fmt::Display for AttentionBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for AttentionShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gqa { heads, kv_heads, head_dim } => write!(f, "gqa {heads}/{kv_heads} heads of {head_dim}"),
            Self::Mla { heads } => write!(f, "mla {heads} heads"),
            Self::SparseMla { heads } => write!(f, "sparse mla {heads} heads"),
            Self::CompressedMqa { heads } => write!(f, "compressed mqa {heads} heads"),
        }
    }
}

/// Also the problem's key in a tuned config, so it must not change.
impl fmt::Display for AttentionProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cache = if self.fp8_kv_cache { "fp8" } else { "bf16" };
        write!(f, "{}, {cache} cache, {} kernels", self.shape, self.backend)
    }
}
