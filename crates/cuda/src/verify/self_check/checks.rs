//! What the self-check runs for a model and a plan.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use octavo_ops::{Matrix, Op, Program, Routing, StreamUpdate};
use octavo_resolver::{Backend, Constants, DecodeKernel, GemmConfig, GemmProblem, KernelFamily, Plan};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::driver::{Kernel, Launch};
use crate::error::Result;
use crate::ops::attention::{AttentionConfig, Pairing};
use crate::ops::gemm::latency;
use crate::ops::tensor::PartialSum;
use crate::verify::cases::attention::AttentionHeads;
use crate::verify::cases::{attention, gemm, moe, norm, sampling, step, streams};
use crate::verify::terms::Terms;
use crate::verify::{Case, Size, dry_run};

/// Enough for several blocks of the kernels that take a token at a time, and a last one that is not full.
const FEW_TOKENS: usize = 37;

/// A check as data, which another process can be given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Check {
    Routing {
        routing: Routing,
        local_experts: Range<usize>,
        shared: usize,
        tokens: usize,
    },
    Hashing(Routing),
    Streams {
        hidden: usize,
        update: StreamUpdate,
        is_last: bool,
    },
    Embedding {
        width: usize,
    },
    Norm {
        width: usize,
        terms: Terms,
        fp8: bool,
    },
    /// Experts come with the model's routing, which some of their kernels do themselves.
    Gemm {
        problem: GemmProblem,
        tokens: usize,
        choice: GemmConfig,
        routing: Option<Routing>,
    },
    NormedGemm {
        matrix: Matrix,
        tokens: usize,
        choice: GemmConfig,
    },
    Attention {
        method: AttentionConfig,
        heads: AttentionHeads,
        decodes: usize,
    },
    /// Rows of equal contexts, which are for timing.
    Decode {
        method: AttentionConfig,
        heads: AttentionHeads,
        rows: usize,
        context: usize,
    },
    Sampling {
        vocabulary: usize,
    },
    /// One of the cases for the kernels around a step, which are the same for every model.
    Step(usize),
}

impl Check {
    /// One for each form in which the program might launch the choice.
    pub(crate) fn of_gemm(program: &Program, problem: GemmProblem, tokens: usize, choice: GemmConfig) -> Vec<Self> {
        let routing = program.all_ops().find_map(|op| match op {
            Op::Experts(op) if GemmProblem::experts(program, op) == problem => Some(op.routing),
            _ => None,
        });
        let mut checks = vec![Self::Gemm { problem, tokens, choice, routing }];
        if let (GemmProblem::Linear(matrix), Backend::Latency) = (problem, choice.backend)
            && latency::can_norm_input(choice.tile, matrix)
        {
            checks.push(Self::NormedGemm { matrix, tokens, choice });
        }
        checks
    }

    pub(crate) fn case(&self, constants: Constants) -> Case {
        self.plain_case().with_constants(constants)
    }

    fn plain_case(&self) -> Case {
        let name = self.to_string();
        let size = Size::Full;
        match self.clone() {
            Self::Routing { routing, local_experts, shared, tokens } => Case::new(name, size, move |fixture| {
                moe::check_routing(fixture, routing, (local_experts.clone(), shared), tokens, moe::Scores::EVEN)
            }),
            Self::Hashing(routing) => Case::new(name, size, move |fixture| moe::check_hashing(fixture, routing)),
            Self::Streams { hidden, update, is_last } => {
                Case::new(name, size, move |fixture| streams::connection(fixture, FEW_TOKENS, hidden, update, is_last))
            }
            Self::Embedding { width } => Case::new(name, size, move |fixture| norm::embedding(fixture, width)),
            Self::Norm { width, terms, fp8 } => {
                Case::new(name, size, move |fixture| norm::add_norm(fixture, FEW_TOKENS, width, terms, fp8))
            }
            Self::Gemm {
                problem: GemmProblem::Experts { gate_up, glu, down, shared, .. },
                tokens,
                choice,
                routing: Some(it),
            } => Case::new(name, size, move |fixture| {
                gemm::experts(fixture, choice, tokens, ([gate_up, down], glu), it, shared)
            }),
            Self::Gemm { problem, tokens, choice, .. } => gemm::case(name, size, problem, tokens, choice),
            Self::NormedGemm { matrix, tokens, choice } => {
                Case::new(name, size, move |fixture| gemm::normed(fixture, choice, tokens, matrix))
            }
            Self::Attention { method, heads, decodes } => attention::step_case(name, method, heads, decodes),
            Self::Decode { method, heads, rows, context } => attention::decode_case(name, method, heads, rows, context),
            Self::Sampling { vocabulary } => sampling::every_setting_case(size, 16, vocabulary),
            Self::Step(index) => step::cases().swap_remove(index),
        }
    }

    /// The family of kernels that a failure of this check rules out; none if no other family could replace it.
    pub(super) fn family(&self) -> Option<KernelFamily> {
        match self {
            Self::Gemm { choice, .. } | Self::NormedGemm { choice, .. } => Some(KernelFamily::Gemm(choice.backend)),
            Self::Attention { method, .. }
                if *method != method.portable() || method.decode.kernel != DecodeKernel::Mma =>
            {
                Some(KernelFamily::HopperAttention)
            }
            _ => None,
        }
    }

    /// What tells apart two checks of one kernel. GEMM problems share kernels that take sizes as arguments, so each
    /// problem is checked. cuBLASLt picks its kernels unseen, so there each range of batch sizes is checked too.
    fn sizes(&self) -> Option<(GemmProblem, Option<usize>)> {
        let Self::Gemm { problem, tokens, choice, .. } = *self else { return None };
        Some((problem, (choice.backend == Backend::CublasLt).then_some(tokens)))
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Routing { routing, .. } => write!(f, "routing to {} of {} experts", routing.top_k, routing.experts),
            Self::Hashing(routing) => write!(f, "hash routing to {} of {} experts", routing.top_k, routing.experts),
            Self::Streams { hidden, .. } => write!(f, "the residual's streams, {hidden} wide"),
            Self::Embedding { width } => write!(f, "the embedding, {width} wide"),
            Self::Norm { width, terms, .. } => write!(f, "the norm of {terms}, {width} wide"),
            Self::Gemm { problem, tokens, choice, .. } => write!(f, "{} {problem}, {tokens} tokens", choice.backend),
            Self::NormedGemm { matrix, tokens, choice } => {
                write!(f, "{} {} with its norm, {tokens} tokens", choice.backend, GemmProblem::Linear(*matrix))
            }
            Self::Attention { heads, method, .. } if method.pairing == Pairing::Always => {
                write!(f, "attention of a prompt in pairs, {heads}")
            }
            Self::Attention { heads, decodes: 0, .. } => write!(f, "attention of a prompt, {heads}"),
            Self::Attention { heads, decodes, method } if method.fold_rows > 1 => {
                write!(f, "attention of {decodes} folded decode rows, {heads}")
            }
            Self::Attention { heads, decodes: rows, .. } | Self::Decode { heads, rows, .. } => {
                write!(f, "attention of {rows} decode rows, {heads}")
            }
            Self::Sampling { vocabulary } => write!(f, "sampling from {vocabulary} tokens"),
            Self::Step(_) => f.write_str("the kernels around a step"),
        }
    }
}

pub(crate) struct Listed {
    pub(super) check: Check,
    pub(super) launches: Vec<Launch>,
}

/// The checks to run: each candidate that is the first to launch one of `kernels` at its sizes, and in its clusters.
pub(super) fn list(program: &Program, plan: &Plan, kernels: &HashSet<&Kernel>) -> Result<Vec<Listed>> {
    let with_launches =
        |check: Check| Ok(Listed { launches: dry_run(&plan.card, &check.case(plan.constants).build)?.launches, check });
    let mut listed = candidates(program, plan).into_par_iter().map(with_launches).collect::<Result<Vec<_>>>()?;
    let mut seen = HashSet::new();
    listed.retain(|Listed { check, launches }| {
        let served = launches.iter().filter(|launch| kernels.contains(&launch.kernel));
        served.filter(|launch| seen.insert((check.sizes(), launch.kernel.clone(), launch.cluster))).count() > 0
    });
    Ok(listed)
}

/// Every check that might apply. Routing comes before the experts, so that its faults are not blamed on a back end.
fn candidates(program: &Program, plan: &Plan) -> Vec<Check> {
    let mut checks = Vec::new();
    for check in program.all_ops().flat_map(|op| besides_gemms(program, plan, op)) {
        if !checks.contains(&check) {
            checks.push(check);
        }
    }
    checks.push(Check::Sampling { vocabulary: program.vocabulary });
    checks.extend((0..step::cases().len()).map(Check::Step));
    for planned in &plan.gemms {
        for range in planned.ranges.iter().rev() {
            // One short of the range's end leaves a tile that is not full.
            let tokens = range.max_tokens - usize::from(range.max_tokens > 2);
            checks.extend(Check::of_gemm(program, planned.problem, tokens, range.choice));
        }
    }
    checks
}

fn besides_gemms(program: &Program, plan: &Plan, op: &Op) -> Vec<Check> {
    let norm = |width: usize, terms| {
        let fp8 = plan.card.converts_fp8() && width.is_multiple_of(octavo_ops::SCALE_BLOCK);
        vec![Check::Norm { width, terms, fp8 }]
    };
    match op {
        Op::Embed(op) => vec![Check::Embedding { width: op.output.width }],
        Op::AddNorm(op) => norm(op.output.width, Terms::bf16(1)),
        Op::HyperConnection(op) => {
            vec![Check::Streams { hidden: op.output.width, update: op.update, is_last: op.is_last }]
        }
        Op::Norm(op) => norm(op.output.width, Terms::bf16(1)),
        Op::Experts(op) => {
            let routing = |tokens| Check::Routing {
                routing: op.routing,
                local_experts: op.local_experts.clone(),
                shared: op.shared,
                tokens,
            };
            let width = op.output.width;
            let count = op.routing.top_k + op.shared;
            let mut checks = Vec::from([FEW_TOKENS, 31, 15, 7].map(routing));
            checks.extend(op.hash_table.map(|_| Check::Hashing(op.routing)));
            checks.extend(norm(width, Terms::bf16(count)));
            if width.is_multiple_of(PartialSum::INT8_PIECE) {
                checks.extend(norm(width, Terms::int8(count)));
            }
            checks
        }
        Op::Gqa(_) | Op::Mla(_) | Op::CompressedMqa(_) => {
            AttentionHeads::of(program, op).map_or(Vec::new(), |heads| attention_checks(plan, heads))
        }
        Op::Linear(_) | Op::Mlp(_) => Vec::new(),
    }
}

/// A prompt with its keys split, and with its jobs paired; and the fewest decode rows of each of the plan's ranges whose
/// choice is new: one to a sequence, and folded.
fn attention_checks(plan: &Plan, heads: AttentionHeads) -> Vec<Check> {
    let method_at = |rows| AttentionConfig::of(plan, heads.shape(), rows, 1);
    let runs = plan.attention(heads.shape()).decode.chunk_by(|a, b| method_at(a.max_tokens) == method_at(b.max_tokens));
    let check = |decodes: usize, longest_run| {
        let method = AttentionConfig::of(plan, heads.shape(), decodes, longest_run);
        let method = AttentionConfig { min_key_parts: 2, ..method };
        Check::Attention { method, heads, decodes: if decodes > 0 { decodes.max(method.fold_rows) } else { 0 } }
    };
    let decodes = runs.flat_map(|run| [1, usize::MAX].map(|longest_run| check(run[0].max_tokens / 2 + 1, longest_run)));
    let method = AttentionConfig { pairing: Pairing::Always, ..method_at(0) };
    let paired = (method.hopper && !method.batch_invariant).then_some(Check::Attention { method, heads, decodes: 0 });
    std::iter::once(check(0, 1)).chain(paired).chain(decodes).collect()
}
