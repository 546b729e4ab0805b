//! Queues steps of every kind and size with no GPU, to learn what serving will need: which kernels, and how much memory.

use std::collections::HashMap;

use octavo_ops::Program;
use octavo_protocol::{Capacity, Row, Work};
use octavo_resolver::{Card, Plan};
use rayon::prelude::*;

use super::input_batch::{InputBatch, SHORT_PREFILL, SlotState};
use super::model_runner::{Addresses, ModelRunner};
use super::start::GpuSettings;
use crate::driver::Memory;
use crate::driver::{Kernel, Launch};
use crate::error::Result;
use crate::lower::{DeviceWeights, LoweredModel};
use crate::ops::batch::PAGE_TOKENS;
use crate::ops::comm::TpGroup;
use crate::ops::queue::{Queue, Workspace, WorkspaceSize};

/// The CUDA context, loaded kernels and graphs.
const DRIVER_BYTES: usize = 768 << 20;
/// More would only slow the scheduler, for a model whose pages are tiny.
const MAX_PAGES: usize = 1 << 18;

/// The memory that one rank of a model takes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Footprint {
    pub weight_bytes: usize,
    /// Activations, scratch and each slot's state.
    pub working_bytes: usize,
    pub kv_bytes_per_token: usize,
}

impl Footprint {
    /// Needs no GPU.
    pub fn of(program: &Program, plan: &Plan, settings: &GpuSettings) -> Result<Self> {
        Ok(DryRun::new(program, plan, &settings.capacity(program)?)?.footprint)
    }

    /// The tokens of KV that fit on an idle card; zero if the model does not.
    pub fn kv_tokens(&self, card: &Card, settings: &GpuSettings) -> usize {
        let free_bytes = card.memory_bytes.saturating_sub(DRIVER_BYTES);
        self.pages(card, settings, free_bytes.saturating_sub(self.fixed_bytes())) * PAGE_TOKENS
    }

    pub(super) fn fixed_bytes(&self) -> usize {
        self.weight_bytes + self.working_bytes
    }

    /// The KV pages that the settings give, when this much is free with all else in place; zero if they do not fit.
    pub(super) fn pages(&self, card: &Card, settings: &GpuSettings, free_bytes: usize) -> usize {
        let usable = free_bytes.saturating_sub(reserve_bytes(card));
        let share = (settings.memory_utilization * card.memory_bytes as f64) as usize;
        let bytes = match settings.kv_cache_bytes {
            Some(bytes) if bytes > usable => 0,
            Some(bytes) => bytes,
            None => share.saturating_sub(self.fixed_bytes()).min(usable),
        };
        (bytes / (self.kv_bytes_per_token * PAGE_TOKENS)).min(MAX_PAGES)
    }
}

/// One launch of each kernel that any step can use.
#[cfg(test)]
pub(crate) fn planned_launches(program: &Program, plan: &Plan, settings: &GpuSettings) -> Vec<Launch> {
    DryRun::new(program, plan, &settings.capacity(program).unwrap()).unwrap().launches.into_values().collect()
}

/// All the launches of one step, in order.
#[cfg(test)]
pub(crate) fn step_launches(program: &Program, plan: &Plan, settings: &GpuSettings, rows: &[Row]) -> Vec<Launch> {
    let (capacity, memory) = (settings.capacity(program).unwrap(), &mut Memory::dry());
    let weights = DeviceWeights::allocate(memory, program).unwrap();
    let mut stage = Stage::new(memory, program, weights, plan, &capacity).unwrap();
    stage.workspace.group = TpGroup::planned(program);
    let inputs = InputBatch::new(rows, 0, &vec![SlotState::empty(); rows.len()], &capacity);
    let mut queue = Queue::new(&plan.card, plan.constants, stage.workspace);
    stage.runner.step(&mut queue, &inputs, capacity.draft_tokens, Addresses::default());
    queue.launches
}

/// Left free for graphs, and for the rounding of each allocation.
fn reserve_bytes(card: &Card) -> usize {
    card.memory_bytes / 128
}

pub(super) struct DryRun {
    /// One launch of each kernel that any step can use.
    pub(super) launches: HashMap<Kernel, Launch>,
    pub(super) needs: WorkspaceSize,
    pub(super) footprint: Footprint,
}

impl DryRun {
    pub(super) fn new(program: &Program, plan: &Plan, capacity: &Capacity) -> Result<Self> {
        Self::in_group(TpGroup::planned(program), program, plan, capacity)
    }

    pub(super) fn in_group(
        group: Option<TpGroup>,
        program: &Program,
        plan: &Plan,
        capacity: &Capacity,
    ) -> Result<Self> {
        let mut memory = Memory::dry();
        let weights = DeviceWeights::allocate(&mut memory, program)?;
        let weight_bytes = memory.bytes();
        let mut stage = Stage::new(&mut memory, program, weights, plan, capacity)?;
        stage.workspace.group = group;

        let merge = |(mut launches, needs): (HashMap<_, _>, WorkspaceSize), (others, other_needs)| {
            launches.extend(others);
            (launches, needs.max(other_needs))
        };
        let plays = steps(capacity).into_par_iter().with_max_len(1).map(|rows| stage.play(&rows));
        let (mut launches, peak) = plays.reduce(Default::default, merge);
        launches.extend(stage.runner.model.finishing.iter().map(|launch| (launch.kernel.clone(), launch.clone())));
        // Needs do not grow quite evenly between the sizes that were tried.
        let with_margin = |bytes: usize| bytes + bytes / 8 + (1 << 20);
        let needs = WorkspaceSize {
            scratch_bytes: with_margin(peak.scratch_bytes),
            table_bytes: with_margin(peak.table_bytes),
        };

        let inbox_bytes = group.map_or(0, |group| group.bytes());
        let working_bytes = memory.bytes() - weight_bytes + needs.scratch_bytes + needs.table_bytes + inbox_bytes;
        let kv_bytes_per_token = stage.runner.model.page_bytes() / PAGE_TOKENS;
        Ok(Self { launches, needs, footprint: Footprint { weight_bytes, working_bytes, kv_bytes_per_token } })
    }
}

/// A pipeline whose addresses lead nowhere.
struct Stage<'a> {
    card: &'a Card,
    capacity: &'a Capacity,
    runner: ModelRunner,
    workspace: Workspace,
}

impl<'a> Stage<'a> {
    fn new(
        memory: &mut Memory,
        program: &Program,
        weights: DeviceWeights,
        plan: &'a Plan,
        capacity: &'a Capacity,
    ) -> Result<Self> {
        let mut model = LoweredModel::new(memory, program, weights, plan, capacity.step_tokens)?;
        model.allocate_cache(&mut Memory::dry(), MAX_PAGES)?;
        let runner = ModelRunner::new(memory, program, model, capacity)?;
        Ok(Self { card: &plan.card, capacity, runner, workspace: Workspace::new(memory, WorkspaceSize::default())? })
    }

    fn play(&self, rows: &[Row]) -> (HashMap<Kernel, Launch>, WorkspaceSize) {
        let inputs = InputBatch::new(rows, 0, &vec![SlotState::empty(); rows.len()], self.capacity);
        let mut queue = Queue::new(self.card, self.runner.model.plan.constants, self.workspace);
        self.runner.step(&mut queue, &inputs, self.capacity.draft_tokens, Addresses::default());
        let needs = queue.needs();
        (queue.launches.into_iter().map(|launch| (launch.kernel.clone(), launch)).collect(), needs)
    }
}

/// The numbers of sequences for which a decode step has a graph.
pub(super) fn graph_sizes(capacity: &Capacity) -> impl Iterator<Item = usize> {
    let most = capacity.max_num_seqs.min(capacity.step_tokens / (1 + capacity.draft_tokens));
    let gap = |size: usize| match size {
        ..8 => size,
        8..32 => 8,
        32..256 => 16,
        _ => size.next_power_of_two() / 4,
    };
    std::iter::successors(Some(1), move |&size| (size < most).then(|| most.min(size + gap(size))))
}

/// Each graph's step; then, at both ends of each range of the plan, the mixtures of rows that need the most.
fn steps(capacity: &Capacity) -> Vec<Vec<Row>> {
    let Capacity { max_num_seqs, step_tokens, context_tokens, draft_tokens, .. } = *capacity;
    let row = |slot, work| Row { slot, new_pages: Vec::new(), work, mask: None };
    let decodes = |count| (0..count).map(|slot| row(slot, Work::Decode { max_position: context_tokens - 1 }));
    let mixture = |tokens: usize, decoding: usize, longest: usize, late: bool| {
        let (prefilled, longest) = (tokens - decoding * (1 + draft_tokens), longest.min(context_tokens));
        let prefill = |(slot, done): (usize, usize)| {
            let length = longest.min(prefilled - done);
            let start = if late { context_tokens - length } else { 0 };
            // A prompt that goes on has one more token to score, and none to draw.
            let next = (longest >= tokens).then_some(0);
            row(slot, Work::Prefill { start, tokens: vec![0; length], next, score: Some(0) })
        };
        decodes(decoding).chain((decoding..max_num_seqs).zip((0..prefilled).step_by(longest)).map(prefill)).collect()
    };

    let mut steps: Vec<Vec<_>> = graph_sizes(capacity).map(|size| decodes(size).collect()).collect();
    let ends = (0..=step_tokens.ilog2()).flat_map(|exponent| [1 << exponent, (1 << exponent) + 1]);
    for tokens in ends.filter(|&tokens| tokens < step_tokens).chain([step_tokens]) {
        let most_decodes = (tokens.saturating_sub(SHORT_PREFILL + 1) / (1 + draft_tokens)).min(max_num_seqs - 1);
        let lengths = [tokens, tokens.div_ceil(max_num_seqs), SHORT_PREFILL + 1, SHORT_PREFILL];
        steps.extend(lengths.map(|longest| mixture(tokens, 0, longest, false)));
        steps.push(mixture(tokens, most_decodes, tokens, false));
    }
    // Attention's kernels change most among the smallest numbers of decode rows, and not only at powers of two.
    steps.extend((1..step_tokens.min(64)).map(|tokens| mixture(tokens, 0, SHORT_PREFILL, false)));
    // Long contexts are slow to queue, and need the most in the largest steps.
    let lengths = [step_tokens, step_tokens.div_ceil(max_num_seqs).max(SHORT_PREFILL + 1)];
    steps.extend(lengths.map(|longest| mixture(step_tokens, 0, longest, true)));
    steps
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use octavo_model::Layout;
    use octavo_resolver::{PlanInputs, PlanOptions, resolve};

    use super::*;

    const DEEPSEEK: &str = "hidden_size=7168 q_lora_rank=1536 num_attention_heads=16 intermediate_size=2304 \
                            vocab_size=16160 moe_intermediate_size=256 n_routed_experts=256 num_experts_per_tok=8";
    const MIXTRAL: &str = "hidden_size=4096 intermediate_size=14336 num_attention_heads=32 num_key_value_heads=8 \
                           head_dim=128 vocab_size=32000";

    /// From one up, and as often small as large.
    fn up_to(rng: &mut fastrand::Rng, most: usize) -> usize {
        ((most + 1) as f64).powf(rng.f64()) as usize
    }

    fn random_step(rng: &mut fastrand::Rng, capacity: &Capacity) -> Vec<Row> {
        let row = |slot, work| Row { slot, new_pages: Vec::new(), work, mask: None };
        let most_decodes = graph_sizes(capacity).last().unwrap();
        let decodes = (up_to(rng, most_decodes + 1) - 1).min(capacity.max_num_seqs - 1);
        let mut rows: Vec<_> = (0..decodes).map(|slot| row(slot, Work::Decode { max_position: 1 })).collect();
        let mut budget = capacity.step_tokens - decodes * (1 + capacity.draft_tokens);
        let (longest, more) = (up_to(rng, capacity.context_tokens), up_to(rng, capacity.max_num_seqs - decodes));
        while budget > 0 && rows.len() < decodes + more {
            let length = rng.usize(1..=longest).min(budget);
            let start = up_to(rng, capacity.context_tokens - length + 1) - 1;
            let (tokens, next, score) = (vec![0; length], rng.bool().then_some(0), rng.bool().then_some(0));
            rows.push(row(rows.len(), Work::Prefill { start, tokens, next, score }));
            budget -= length;
        }
        rows
    }

    /// A mini model with some of its config's numbers replaced.
    fn model(name: &str, sizes: &str) -> octavo_model::Model {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../tests/models/{name}/config.json"));
        let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        for (key, size) in sizes.split(' ').filter_map(|pair| pair.split_once('=')) {
            config[key] = size.parse::<usize>().unwrap().into();
        }
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        octavo_model::Model::open(folder.path()).unwrap()
    }

    #[test]
    fn a_long_context_needs_no_more_scratch_than_a_short_one() {
        let (card, options) = (&Card::named("h100").unwrap(), &PlanOptions::default());
        for (name, sizes) in [("deepseek-v3-mini", DEEPSEEK), ("mixtral-mini", MIXTRAL)] {
            let program = &model(name, sizes).program(Layout::default(), 0).unwrap();
            let plan = resolve(PlanInputs { card, program, step_tokens: 8192, options }).unwrap();
            let [short, long] = [8000, 80_000].map(|context_tokens| {
                let (page_tokens, vocabulary) = (PAGE_TOKENS, program.vocabulary);
                let capacity = Capacity {
                    pages: 0,
                    page_tokens,
                    max_num_seqs: 256,
                    step_tokens: 8192,
                    context_tokens,
                    vocabulary,
                    draft_tokens: 0,
                };
                DryRun::new(program, &plan, &capacity).unwrap().needs.scratch_bytes
            });
            assert_eq!(long, short, "{name}");
        }
    }

    #[test]
    fn no_step_needs_more_than_the_rehearsal_found() {
        let models =
            [("deepseek-v3-mini", ""), ("deepseek-v3-mini", DEEPSEEK), ("mixtral-mini", ""), ("mixtral-mini", MIXTRAL)];
        let models = models.map(|(name, sizes)| model(name, sizes));
        let both_ways = |card: Card| [Card { has_cublaslt: true, ..card.clone() }, card];
        let cards = Vec::from_iter(Card::names().filter_map(Card::named).flat_map(both_ways));
        (0..32).into_par_iter().for_each(|seed| {
            let rng = &mut fastrand::Rng::with_seed(seed as u64);
            let (model, card) = (&models[seed % 4], &cards[rng.usize(..cards.len())]);
            let draft_tokens = if seed % 4 < 2 { rng.usize(..4) } else { 0 };
            let settings = GpuSettings {
                device: 0,
                max_num_seqs: if seed < 8 { 256 } else { up_to(rng, 1024) },
                step_tokens: if seed < 8 { 8192 } else { draft_tokens + up_to(rng, 8192) },
                context_tokens: if seed < 8 { model.context_tokens() } else { up_to(rng, model.context_tokens()) },
                draft_tokens,
                memory_utilization: 1.0,
                kv_cache_bytes: None,
            };
            let program = &model.program(Layout { draft: draft_tokens > 0, ..Layout::default() }, 0).unwrap();
            let options = &PlanOptions {
                batch_invariant: seed % 3 == 0,
                fp8_kv_cache: card.converts_fp8() && rng.bool(),
                ..PlanOptions::default()
            };
            let capacity = settings.capacity(program).unwrap();
            let plan = resolve(PlanInputs { card, program, step_tokens: capacity.step_tokens, options }).unwrap();
            let dry_run = DryRun::new(program, &plan, &capacity).unwrap();

            let weights = DeviceWeights::allocate(&mut Memory::dry(), program).unwrap();
            let stage = Stage::new(&mut Memory::dry(), program, weights, &plan, &capacity).unwrap();
            for _ in 0..200 {
                let (launches, needs) = stage.play(&random_step(rng, &capacity));
                assert!(dry_run.needs.covers(needs), "seed {seed}, {settings:?}: {needs:?} > {:?}", dry_run.needs);
                let new = launches.keys().find(|kernel| !dry_run.launches.contains_key(kernel));
                assert!(new.is_none(), "seed {seed}, {settings:?}: {new:?} was not rehearsed");
            }
        });
    }
}
