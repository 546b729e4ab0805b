//! Brings one rank up: weights and kernels, working memory, the KV cache, CUDA graphs, and a first two steps.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use octavo_ops::{Program, WeightSource};
use octavo_protocol::{Admission, MAX_DRAFTS, Row, Step, Work};

use super::dry_run::graph_shapes;
use super::executor::{DecodeGraphs, StepBuffers, split_off_second_part};
use super::footprint::gibibytes;
use super::input_batch::{InputBatch, SlotState};
use super::model_runner::ModelRunner;
use super::step_sizes::StepSizes;
use super::throttle::Throttle;
use super::{Communicator, GpuExecutor, GpuSettings, RankContext, RankPlan};
use crate::driver::{Event, Gpu, Launch, Launcher, Memory};
use crate::error::{Error, Result};
use crate::jit::Compiler;
use crate::lower::{DeviceWeights, LoweredModel};
use crate::ops::masks::MaskTable;
use crate::ops::queue::Workspace;
use crate::ops::sampling::LogprobsReport;

const STEPS_IN_FLIGHT: usize = 2;
/// Steps of up to this many tokens also get one CUDA graph of both their parts.
const WHOLE_GRAPH_TOKENS: usize = 8;
const WARM_UP_TOKENS: usize = 12;
const WARM_UP_DEADLINE: Duration = Duration::from_secs(120);

impl GpuExecutor {
    /// Call it on the thread that will submit the steps. `final_plan` runs on another while the weights load, since
    /// they do not depend on the plan.
    pub(crate) fn load(
        context: &RankContext,
        communicator: Option<Communicator>,
        program: &Program,
        source: &dyn WeightSource,
        settings: &GpuSettings,
        fp8_kv_cache: bool,
        final_plan: impl FnOnce() -> Result<Arc<RankPlan>> + Send,
    ) -> Result<Self> {
        let gpu = &context.gpu;
        let logs = context.is_first;
        gpu.bind()?;
        let mut memory = Memory::on(gpu);
        let mut weights = DeviceWeights::allocate(&mut memory, program)?;
        if fp8_kv_cache {
            weights.read_kv_scales(program, source, logs)?;
        }
        let (rank_plan, mut launcher) = std::thread::scope(|scope| {
            let compiling = scope.spawn(|| {
                let rank_plan = final_plan()?;
                load_kernels(gpu, &rank_plan, logs).map(|launcher| (rank_plan, launcher))
            });
            let started = Instant::now();
            let loaded = weights.load(gpu, source, logs);
            if logs && loaded.is_ok() {
                tracing::info!("{} of weights loaded in {:.1?}", gibibytes(memory.bytes()), started.elapsed());
            }
            loaded.and(compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        launcher.nccl = communicator.as_ref().and_then(|communicator| communicator.nccl);

        let mut capacity = settings.capacity(program)?;
        let workspace = Workspace::new(&mut memory, rank_plan.workspace_size)?;
        let mut model = LoweredModel::new(&mut memory, program, weights, &rank_plan.plan, capacity.step_tokens)?;
        model.group = communicator.as_ref().map(|communicator| communicator.group);
        launcher.run(&model.after_load)?;
        gpu.stream().finish()?;
        let mut runner = ModelRunner::new(&mut memory, program, model, &capacity)?;

        // Ranks that share a card must all see the same free memory.
        context.barrier()?;
        let footprint = rank_plan.footprint;
        capacity.pages = footprint.pages_on(gpu, settings, 0)?;
        capacity.usable().map_err(|error| Error::Setup(error.0))?;
        context.barrier()?;
        match settings.offload_bytes {
            0 => runner.model.allocate_cache(&mut memory, capacity.pages)?,
            _ => runner.model.allocate_cache_in_runs(&mut memory, capacity.pages)?,
        }
        if logs {
            let kv_tokens = capacity.pages * capacity.page_tokens;
            let working = gibibytes(footprint.working_bytes);
            let kv = gibibytes(kv_tokens * footprint.kv_bytes_per_token());
            tracing::info!("working memory takes {working}, and the KV cache {kv} for {kv_tokens} tokens");
        }

        let mut executor = Self {
            gpu: gpu.clone(),
            rank: program.rank.index,
            capacity,
            slots: capacity.slots(program.mesh.dp_rank(program.rank.index).index),
            own_masks: 0..0,
            launcher,
            runner,
            workspace,
            slot_states: vec![SlotState::empty(); capacity.max_num_seqs],
            idle: Vec::new(),
            in_flight: VecDeque::new(),
            held_back: None,
            communicator,
            throttle: Throttle::default(),
            _memory: memory,
        };
        let with_graphs = settings.uses_graphs(executor.launcher.nccl.is_some());
        executor.idle = (0..STEPS_IN_FLIGHT).map(|_| executor.step_buffers(with_graphs)).collect::<Result<_>>()?;
        executor.warm_up(context)?;
        Ok(executor)
    }

    /// New buffers for one step in flight, and any CUDA graphs over them: one for each shape of decode step.
    fn step_buffers(&self, with_graphs: bool) -> Result<StepBuffers> {
        let mut buffers = StepBuffers {
            tables: self.gpu.pinned(self.workspace.size.table_bytes)?,
            sampled: self.gpu.pinned(self.capacity.step_tokens * size_of::<i32>())?,
            reports: self.gpu.pinned(self.capacity.step_tokens * size_of::<LogprobsReport>())?,
            drafts: self.gpu.pinned(self.capacity.max_num_seqs * MAX_DRAFTS * size_of::<i32>())?,
            masks: self.gpu.pinned(MaskTable::most_bytes(&self.capacity))?,
            done: Event::new()?,
            graphs: Vec::new(),
        };
        let capture = |launches: &[Launch]| {
            let graph = self.launcher.capture(launches)?;
            if self.communicator.is_some() { graph.uploaded() } else { Ok(graph) }
        };
        for (sequences, drafts) in graph_shapes(&self.capacity).filter(|_| with_graphs) {
            let step = Step { drafts, ..Step::default() };
            let all_padding = InputBatch::new(&step, sequences, &[], &self.capacity, self.runner.short_prefills());
            let mut queue = self.runner.new_queue(self.workspace);
            let sizes = StepSizes::of_graph(&self.capacity, sequences, drafts);
            let first_part = self.runner.step(&mut queue, &all_padding, &sizes, buffers.addresses());
            let is_short = sequences * (1 + drafts) <= WHOLE_GRAPH_TOKENS;
            let whole = is_short.then(|| capture(&queue.launches)).transpose()?;
            let second_part = split_off_second_part(&mut queue.launches, first_part);
            let parts = [capture(&queue.launches)?, capture(&second_part)?];
            buffers.graphs.push(DecodeGraphs { sequences, drafts, parts, whole });
        }
        Ok(buffers)
    }

    /// A short prefill and a decode, on the first pages of each data-parallel rank.
    fn warm_up(&mut self, context: &RankContext) -> Result<()> {
        let length = WARM_UP_TOKENS.min(self.capacity.step_tokens);
        let tokens: Vec<_> = (0..length).map(|token| (token % self.capacity.vocabulary) as u32).collect();
        let slots = Vec::from_iter((0..self.capacity.dp_ranks).map(|dp_rank| self.capacity.slots(dp_rank).start));
        let admission = |&slot: &usize| Admission {
            slot,
            tokens: tokens.as_slice().into(),
            prompt_len: length,
            ..Admission::default()
        };
        let drafts = self.capacity.draft_tokens;
        let window_pages = self.capacity.window.map_or(0, |_| self.capacity.window_parts as u32);
        let step = |admitted: Vec<_>, work: Work| {
            let if_new = |pages: Range<u32>| Vec::from_iter(pages.filter(|_| !admitted.is_empty()));
            let row = |&slot: &usize| Row {
                slot,
                new_pages: if_new(0..1),
                new_window_pages: if_new(1..1 + window_pages),
                work: work.clone(),
                mask: None,
            };
            let rows = slots.iter().map(row).collect();
            Step { admitted, rows, drafts, ..Step::default() }
        };
        let prefill = Work::Prefill { start: 0, tokens: tokens.clone(), next: None, score: None };
        context.barrier()?;
        self.launch(&step(slots.iter().map(admission).collect(), prefill))?;
        context.barrier()?;
        self.launch(&step(Vec::new(), Work::Decode { max_position: length }))?;
        for kind in ["prefill", "decode"] {
            if self.finish(WARM_UP_DEADLINE)?[0].not_finite {
                let fix = "check the checkpoint's weights and scales, and run `octavo doctor`";
                return Err(Error::Wrong(format!("the warm-up's {kind} step gave logits that are not finite; {fix}")));
            }
        }
        Ok(())
    }
}

/// A launcher with every kernel that the dry run met.
fn load_kernels(gpu: &Arc<Gpu>, rank_plan: &RankPlan, logs: bool) -> Result<Launcher> {
    let started = Instant::now();
    gpu.bind()?;
    let compiler = Compiler::new(gpu.card.hardware())?;
    let mut launcher = Launcher::new(gpu);
    compiler.load(&mut launcher, rank_plan.launches.values())?;
    if logs {
        let files = BTreeSet::from_iter(rank_plan.launches.keys().map(|kernel| kernel.file.trim_end_matches(".cu")));
        let files = Vec::from_iter(files).join(", ");
        let cache = compiler.cache.map_or("nowhere".into(), |folder| format!("in {}", folder.display()));
        tracing::info!(
            "{} kernels ready in {:.1?}, cached {cache}: {files}",
            rank_plan.launches.len(),
            started.elapsed()
        );
    }
    Ok(launcher)
}
