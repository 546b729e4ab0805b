//! Queues steps of every kind and size with no GPU, to learn what serving will need: which kernels, and how much memory.

use std::collections::HashMap;

use octavo_ops::Program;
use octavo_protocol::{Capacity, LayeredChunk, Row, Step, Work};
use octavo_resolver::{Plan, ShortPrefills};
use rayon::prelude::*;

use super::footprint::MAX_PAGES;
use super::input_batch::{InputBatch, SlotState};
use super::model_runner::{HostAddresses, ModelRunner};
use super::step_sizes::StepSizes;
use super::{Footprint, GpuSettings};
use crate::driver::{Kernel, Launch, Memory};
use crate::error::Result;
use crate::lower::{DeviceWeights, LoweredModel};
use crate::ops::comm::{Piece, RankGroup};
use crate::ops::queue::{Queue, Workspace, WorkspaceSize};

/// A plan, and all that one rank needs in order to serve by it.
pub(crate) struct RankPlan {
    pub(crate) plan: Plan,
    /// One launch of each kernel that any step can use.
    pub(crate) launches: HashMap<Kernel, Launch>,
    pub(crate) workspace_size: WorkspaceSize,
    pub(crate) footprint: Footprint,
}

impl RankPlan {
    pub(crate) fn new(program: &Program, plan: Plan, settings: &GpuSettings) -> Result<Self> {
        let mut dry = DryModel::new(program, &plan, settings)?;
        let page_bytes = dry.runner.model.page_bytes();
        dry.runner.model.drop_repeated_layers();
        let by_kernel = |launch: Launch| (launch.kernel.clone(), launch);
        let needs_of = |(step, dp_tokens): (Step, Vec<usize>)| {
            let queue = dry.queue(&step, &dp_tokens);
            (queue.needs(), HashMap::from_iter(queue.launches.into_iter().map(by_kernel)))
        };
        let merge = |(size, mut launches): (WorkspaceSize, HashMap<_, _>), (other_size, others)| {
            launches.extend(others);
            (size.max(other_size), launches)
        };
        let mut steps = Vec::new();
        for drafts in dry.capacity.draft_lengths() {
            // Steps with fewer drafts differ only if they decode, or if the MTP layer then stops early.
            let all_differ = drafts == dry.capacity.draft_tokens || drafts == 0 && dry.runner.has_draft_layer;
            let extremes = extreme_steps(&Capacity { draft_tokens: drafts, ..dry.capacity }, &plan, dry.sharers);
            let differing =
                extremes.into_iter().filter(|rows| all_differ || matches!(rows[0].work, Work::Decode { .. }));
            for rows in differing {
                let step = Step { rows, drafts, ..Step::default() };
                let others = dry.extreme_other_ranks(&step);
                steps.extend(others.into_iter().map(|tokens| (step.clone(), vec![tokens; dry.capacity.dp_ranks])));
            }
        }
        let idle = Step { drafts: dry.capacity.draft_tokens, ..Step::default() };
        steps.extend(dry.idle_steps().map(|dp_tokens| (idle.clone(), dp_tokens)));
        steps.extend(pausing_step(&dry.capacity, &plan).map(|step| (step, vec![0])));
        let (peak, mut launches) = steps.into_par_iter().with_max_len(1).map(needs_of).reduce(Default::default, merge);
        let model = &dry.runner.model;
        launches.extend(model.after_load.iter().cloned().map(by_kernel));

        // Needs do not grow quite evenly between the sizes that were tried.
        let with_margin = |bytes: usize| bytes + bytes / 8 + (1 << 20);
        let scratch_bytes = with_margin(peak.scratch_bytes);
        let table_bytes = with_margin(peak.table_bytes);
        let inbox_bytes = model.group.map_or(0, |group| group.bytes());
        let footprint = Footprint {
            weight_bytes: dry.weight_bytes,
            working_bytes: dry.state_bytes + scratch_bytes + table_bytes + inbox_bytes,
            page_bytes,
            page_tokens: dry.capacity.page_tokens,
        };
        Ok(Self { plan, launches, workspace_size: WorkspaceSize { scratch_bytes, table_bytes }, footprint })
    }
}

/// A model runner whose addresses lead nowhere.
pub(crate) struct DryModel {
    pub(crate) capacity: Capacity,
    dp_rank: usize,
    /// How many ranks divide the rows for a dispatch.
    sharers: usize,
    runner: ModelRunner,
    workspace: Workspace,
    weight_bytes: usize,
    /// Activations and each slot's state.
    state_bytes: usize,
}

impl DryModel {
    pub(crate) fn new(program: &Program, plan: &Plan, settings: &GpuSettings) -> Result<Self> {
        let capacity = settings.capacity(program)?;
        let memory = &mut Memory::dry();
        let weights = DeviceWeights::allocate(memory, program)?;
        let weight_bytes = memory.bytes();
        let mut model = LoweredModel::new(memory, program, weights, plan, capacity.step_tokens)?;
        model.group = plan.comm.as_ref().map(|comm| RankGroup::unconnected(program, comm));
        model.allocate_cache(&mut Memory::dry(), MAX_PAGES)?;
        let runner = ModelRunner::new(memory, program, model, &capacity)?;
        let workspace = Workspace::new(memory, WorkspaceSize::default())?;
        let dp_rank = program.mesh.dp_rank(program.rank.index).index;
        let sharers = if program.mesh.dp > 1 { program.mesh.tp } else { 1 };
        Ok(Self {
            capacity,
            dp_rank,
            sharers,
            runner,
            workspace,
            weight_bytes,
            state_bytes: memory.bytes() - weight_bytes,
        })
    }

    /// All the launches of a step, while each other data-parallel rank has its `dp_tokens`.
    pub(crate) fn queue(&self, step: &Step, dp_tokens: &[usize]) -> Queue<'_> {
        let slot_states = vec![SlotState::empty(); step.rows.len()];
        let inputs = InputBatch::new(step, 0, &slot_states, &self.capacity, self.runner.short_prefills());
        let mut queue = self.runner.new_queue(self.workspace);
        let own = StepSizes::of(step, &self.capacity);
        let most_sequences = |&tokens: &usize| tokens.min(self.capacity.max_num_seqs);
        let mut sizes =
            StepSizes { tokens: dp_tokens.into(), sequences: dp_tokens.iter().map(most_sequences).collect() };
        (sizes.tokens[self.dp_rank], sizes.sequences[self.dp_rank]) = (own.tokens[0], own.sequences[0]);
        self.runner.step(&mut queue, &inputs, &sizes, HostAddresses::default());
        queue
    }

    /// Other ranks' tokens, for steps in which this one has none. Their totals are both ends of each range of the plan.
    fn idle_steps(&self) -> impl Iterator<Item = Vec<usize>> {
        let others = self.capacity.dp_ranks - 1;
        range_ends(self.capacity.step_tokens).filter(move |_| others > 0).map(move |total| {
            let mut dp_tokens = Vec::from_iter((0..others).map(|other| (total + other) / others));
            dp_tokens.insert(self.dp_rank, 0);
            dp_tokens
        })
    }

    /// The tokens for each other rank that are worth trying beside this step: none, as many, and as many as fit with
    /// no further piece.
    fn extreme_other_ranks(&self, step: &Step) -> Vec<usize> {
        let Capacity { dp_ranks, step_tokens, .. } = self.capacity;
        if dp_ranks == 1 {
            return vec![0];
        }
        let own = StepSizes::of(step, &self.capacity).tokens[0];
        let pieces = |others| {
            Piece::cut_shares(&[vec![own], vec![others; dp_ranks - 1]].concat(), self.sharers, step_tokens).len()
        };
        let fullest = Vec::from_iter(1..=step_tokens).partition_point(|&others| pieces(others) <= pieces(1));
        vec![0, own, fullest]
    }
}

/// The numbers of sequences and of drafts for which a decode step has CUDA graphs.
pub(crate) fn graph_shapes(capacity: &Capacity) -> impl Iterator<Item = (usize, usize)> {
    let sizes = |draft_tokens| graph_sizes(&Capacity { draft_tokens, ..*capacity });
    capacity.draft_lengths().flat_map(move |drafts| sizes(drafts).map(move |sequences| (sequences, drafts)))
}

/// Those numbers of sequences, at the capacity's most drafts.
pub(crate) fn graph_sizes(capacity: &Capacity) -> impl Iterator<Item = usize> + use<> {
    let most = capacity.max_num_seqs.min(capacity.step_tokens / (1 + capacity.draft_tokens));
    let gap = |size: usize| match size {
        ..8 => size,
        8..32 => 8,
        32..256 => 16,
        _ => size.next_power_of_two() / 4,
    };
    std::iter::successors(Some(1), move |&size| (size < most).then(|| most.min(size + gap(size))))
}

fn range_ends(step_tokens: usize) -> impl Iterator<Item = usize> {
    let ends = (0..=step_tokens.ilog2()).flat_map(|exponent| [1 << exponent, (1 << exponent) + 1]);
    ends.filter(move |&tokens| tokens < step_tokens).chain([step_tokens])
}

/// A layered chunk's step is made of passes that other steps have too, but it has the tables of two: with that chunk,
/// and without. Those are largest for many chunks after long contexts.
fn pausing_step(capacity: &Capacity, plan: &Plan) -> Option<Step> {
    capacity.pausable_layers?;
    let rows = extreme_steps(capacity, plan, 1).pop()?;
    let layered = Some(LayeredChunk { slot: rows.last()?.slot, layers: 0..1 });
    Some(Step { rows, drafts: capacity.draft_tokens, layered, ..Step::default() })
}

/// Each CUDA graph's step; then, at both ends of each range of the plan, the mixtures of rows that need the most.
fn extreme_steps(capacity: &Capacity, plan: &Plan, sharers: usize) -> Vec<Vec<Row>> {
    let Capacity { max_num_seqs, step_tokens, context_tokens, draft_tokens, .. } = *capacity;
    let ShortPrefills { tokens: short_prefill, absorbed_tokens } = ShortPrefills::of(plan);
    let gathers = plan.attention.iter().any(|planned| planned.problem.shape.gathers());
    let row = |slot, work| Row { slot, new_pages: Vec::new(), new_window_pages: Vec::new(), work, mask: None };
    let decodes = |count| (0..count).map(|slot| row(slot, Work::Decode { max_position: context_tokens - 1 }));
    // `decoding` sequences decode, and prefills of up to `longest` tokens fill the rest, after up to `cached` tokens.
    let mixture = |tokens: usize, decoding: usize, longest: usize, cached: usize| {
        let prefilled = tokens - decoding * (1 + draft_tokens);
        let longest = longest.min(context_tokens);
        let prefill = |(slot, done): (usize, usize)| {
            let length = longest.min(prefilled - done);
            let start = cached.min(context_tokens - length);
            // A prompt that goes on has one more token to score, and none to sample.
            let next = (longest >= tokens).then_some(0);
            row(slot, Work::Prefill { start, tokens: vec![0; length], next, score: Some(0) })
        };
        decodes(decoding).chain((decoding..max_num_seqs).zip((0..prefilled).step_by(longest)).map(prefill)).collect()
    };

    let mut steps: Vec<Vec<_>> = graph_sizes(capacity).map(|size| decodes(size).collect()).collect();
    for tokens in range_ends(step_tokens) {
        let most_decodes = (tokens.saturating_sub(short_prefill + 1) / (1 + draft_tokens)).min(max_num_seqs - 1);
        let lengths = [tokens, tokens.div_ceil(max_num_seqs), short_prefill + 1, short_prefill];
        steps.extend(lengths.map(|longest| mixture(tokens, 0, longest, 0)));
        steps.push(mixture(tokens, most_decodes, tokens, 0));
        // Sparse attention takes its own kernels only once a context outgrows the selection.
        steps.extend(gathers.then(|| mixture(tokens, 0, tokens, context_tokens)));
        if tokens > short_prefill && absorbed_tokens > 0 && context_tokens > ShortPrefills::ABSORBED_CONTEXT {
            let longest = absorbed_tokens.min(context_tokens - ShortPrefills::ABSORBED_CONTEXT);
            steps.push(mixture(tokens, 0, longest, ShortPrefills::ABSORBED_CONTEXT));
        }
    }
    // The same ends, for each rank's share of a dispatch.
    let whole = range_ends(step_tokens).map(|share| share * sharers).filter(|&it| sharers > 1 && it <= step_tokens);
    steps.extend(whole.map(|tokens| mixture(tokens, 0, tokens, 0)));
    // Long contexts are slow to queue, and need the most in the largest steps.
    let lengths = [step_tokens, step_tokens.div_ceil(max_num_seqs).max(short_prefill + 1)];
    steps.extend(lengths.map(|longest| mixture(step_tokens, 0, longest, context_tokens)));
    steps
}
