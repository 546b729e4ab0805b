//! Start-up: all that can refuse comes before the first weight is read, and nothing is left to compile afterwards.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use octavo_ops::{Program, WeightSource};
use octavo_protocol::{Admission, Capacity, Row, STEPS_IN_FLIGHT, Step, Work};
use octavo_resolver::{GemmProblem, Plan, PlanInputs, PlanOptions, resolve};

use super::communicator::{Communicator, RankContext};
use super::dry_run::{DryRun, Footprint, graph_sizes};
use super::input_batch::{InputBatch, SlotState};
use super::model_runner::ModelRunner;
use super::{GpuExecutor, StepBuffers};
use crate::driver::Kernel;
use crate::driver::Memory;
use crate::driver::{Event, Gpu, Kernels};
use crate::error::{Error, Result};
use crate::lower::{DeviceWeights, LoweredModel};
use crate::ops::batch::PAGE_TOKENS;
use crate::ops::queue::{Queue, Workspace};
use crate::ops::sampling::LogprobsReport;
use crate::ops::step::MAX_DRAFTS;
use crate::verify::self_check;

/// Kernels put tokens along grid dimensions that end just past this.
const MAX_STEP_TOKENS: usize = 1 << 15;
const WARM_UP_TOKENS: usize = 12;
const WARM_UP_DEADLINE: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct GpuSettings {
    pub device: usize,
    pub max_num_seqs: usize,
    pub step_tokens: usize,
    pub context_tokens: usize,
    pub draft_tokens: usize,
    /// The share of the card's memory that weights, working memory and the KV cache may take together.
    pub memory_utilization: f64,
    /// Outranks `memory_utilization`.
    pub kv_cache_bytes: Option<usize>,
}

impl GpuSettings {
    /// With no pages yet.
    pub(super) fn capacity(&self, program: &Program) -> Result<Capacity> {
        let Self { max_num_seqs, step_tokens, context_tokens, draft_tokens, .. } = *self;
        let most_drafts = if program.draft.is_some() { MAX_DRAFTS } else { 0 };
        let limits = [
            ("num_speculative_tokens", draft_tokens, 0, most_drafts),
            ("--max-num-seqs", max_num_seqs, 1, MAX_STEP_TOKENS),
            ("--max-num-batched-tokens", step_tokens, 1 + draft_tokens, MAX_STEP_TOKENS),
            ("--max-model-len", context_tokens, 1, 1 << 24),
        ];
        if let Some((name, value, least, most)) = limits.iter().find(|(_, it, least, most)| it < least || it > most) {
            return Err(Error::Setup(format!("{name} is {value}, and on a GPU it must be from {least} to {most}")));
        }
        let (page_tokens, vocabulary) = (PAGE_TOKENS, program.vocabulary);
        Ok(Capacity { pages: 0, page_tokens, max_num_seqs, step_tokens, context_tokens, vocabulary, draft_tokens })
    }
}

impl GpuExecutor {
    /// Call it on the thread that will submit the steps.
    pub fn start(
        program: &Program,
        source: &dyn WeightSource,
        settings: &GpuSettings,
        options: &PlanOptions,
    ) -> Result<Self> {
        assert_eq!(program.rank.count, 1, "`GpuRanks` starts several ranks");
        let (capacity, gpu) = (settings.capacity(program)?, Gpu::open(settings.device)?);
        let inputs = PlanInputs { card: &gpu.card, program, step_tokens: capacity.step_tokens, options };
        let mut planned = Planned::new(inputs, &capacity)?;
        let footprint = planned.dry_run.footprint;
        count_pages(&gpu, settings, &footprint, footprint.fixed_bytes())?;

        // The self-check runs while the weights load if both fit, and has ended before the KV cache is sized.
        let gpus = std::slice::from_ref(&gpu);
        let overlaps = gpu.free_bytes()? >= footprint.fixed_bytes() + self_check::bytes(program);
        if !overlaps {
            planned.check(gpus, inputs, &capacity)?;
        }
        let meanwhile = |planned: &mut Planned| if overlaps { planned.check(gpus, inputs, &capacity) } else { Ok(()) };
        Self::load(gpu.clone(), None, program, source, settings, planned, meanwhile)
    }

    /// One of several ranks, on its own thread, with the plan from [`choose_plan`].
    pub(super) fn start_rank(
        member: &RankContext,
        program: &Program,
        source: &dyn WeightSource,
        settings: &GpuSettings,
        plan: Plan,
    ) -> Result<Self> {
        member.gpu.bind()?;
        // Routers and some projections run whole on every rank, and must give the same bits.
        let layers =
            plan.gemms.iter().filter(|it| !it.problem.is_experts() && it.problem != GemmProblem::head(program));
        let choices = Vec::from_iter(layers.flat_map(|planned| &planned.ranges).map(|range| range.choice));
        if !member.all_agree(format!("{:?}", (plan.card.capability, plan.card.sms, plan.fp8_kv_cache, choices)))? {
            let fix = "give all nodes the same kind of GPU, --moe-backend, --kv-cache-dtype and --tuned-config";
            return Err(Error::Setup(format!("the ranks' kernel plans differ; {fix}")));
        }
        let communicator = member.connect()?;
        if plan.batch_invariant && communicator.nccl.is_some() {
            return Err(Error::Setup("--batch-invariant cannot be kept with NCCL, whose order of sums varies".into()));
        }
        let dry_run = DryRun::in_group(Some(communicator.group), program, &plan, &settings.capacity(program)?)?;
        let planned = Planned { plan, dry_run };
        Self::load(member.gpu.clone(), Some((member, communicator)), program, source, settings, planned, |_| Ok(()))
    }

    /// `meanwhile` runs while the weights load, and may change the plan.
    fn load(
        gpu: Arc<Gpu>,
        group: Option<(&RankContext, Communicator)>,
        program: &Program,
        source: &dyn WeightSource,
        settings: &GpuSettings,
        mut planned: Planned,
        meanwhile: impl FnOnce(&mut Planned) -> Result<()> + Send,
    ) -> Result<Self> {
        let ((member, communicator), mut capacity) = (group.unzip(), settings.capacity(program)?);
        let meet = || member.map_or(Ok(()), |member| member.host_group.meet());
        let (speaks, footprint) = (member.is_none_or(RankContext::is_first), planned.dry_run.footprint);
        let (mut memory, mut kernels) = (Memory::on(&gpu), Kernels::new(&gpu)?);
        kernels.nccl = communicator.as_ref().and_then(|communicator| communicator.nccl);
        let weights = DeviceWeights::allocate(&mut memory, program)?;
        std::thread::scope(|scope| {
            let compiling = scope.spawn(|| {
                meanwhile(&mut planned)?;
                compile(&gpu, &mut kernels, &planned.dry_run, speaks)
            });
            let loaded = load(&gpu, &weights, source, &footprint, speaks);
            loaded.and(compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;

        let Planned { plan, dry_run: DryRun { needs, footprint, .. } } = planned;
        let mut workspace = Workspace::new(&mut memory, needs)?;
        workspace.group = communicator.as_ref().map(|communicator| communicator.group);
        let model = LoweredModel::new(&mut memory, program, weights, &plan, capacity.step_tokens)?;
        kernels.run(&model.finishing)?;
        gpu.stream().finish()?;
        let mut runner = ModelRunner::new(&mut memory, program, model, &capacity)?;
        // Ranks that share a card must all see the same free memory.
        meet()?;
        capacity.pages = count_pages(&gpu, settings, &footprint, 0)?;
        meet()?;
        runner.model.allocate_cache(&mut memory, capacity.pages)?;
        let kv_tokens = capacity.pages * PAGE_TOKENS;
        let (working, kv) = (gibibytes(footprint.working_bytes), gibibytes(kv_tokens * footprint.kv_bytes_per_token));
        if speaks {
            tracing::info!("working memory takes {working}, and the KV cache {kv} for {kv_tokens} tokens");
        }

        let (slot_states, idle, in_flight) =
            (vec![SlotState::empty(); capacity.max_num_seqs], Vec::new(), VecDeque::new());
        let mut executor = Self {
            gpu,
            rank: program.rank.index,
            plan,
            capacity,
            kernels,
            runner,
            workspace,
            slot_states,
            idle,
            in_flight,
            communicator,
            _memory: memory,
        };
        executor.idle = (0..STEPS_IN_FLIGHT).map(|_| executor.new_lane()).collect::<Result<_>>()?;
        executor.warm_up(|| Ok(meet()?))?;
        Ok(executor)
    }

    fn new_lane(&self) -> Result<StepBuffers> {
        let mut buffers = StepBuffers {
            inbox: self.gpu.pinned(self.workspace.size.table_bytes)?,
            sampled: self.gpu.pinned(self.capacity.step_tokens * size_of::<i32>())?,
            reports: self.gpu.pinned(self.capacity.step_tokens * size_of::<LogprobsReport>())?,
            done: Event::new()?,
            graphs: Vec::new(),
        };
        for size in graph_sizes(&self.capacity) {
            let inputs = InputBatch::new(&[], size, &[], &self.capacity);
            let mut queue = Queue::new(&self.gpu.card, self.plan.constants, self.workspace);
            self.runner.step(&mut queue, &inputs, self.capacity.draft_tokens, buffers.addresses());
            let graph = self.kernels.capture(&queue.launches)?;
            buffers.graphs.push((size, if self.communicator.is_some() { graph.uploaded()? } else { graph }));
        }
        Ok(buffers)
    }

    /// A short prefill and a decode, on the first page. All ranks `meet` before each.
    fn warm_up(&mut self, meet: impl Fn() -> Result<()>) -> Result<()> {
        let length = WARM_UP_TOKENS.min(self.capacity.step_tokens);
        let tokens: Vec<_> = (0..length).map(|token| (token % self.capacity.vocabulary) as u32).collect();
        let admission =
            Admission { slot: 0, tokens: tokens.as_slice().into(), prompt_len: length, sampling: Arc::default() };
        let row = |new_pages, work| vec![Row { slot: 0, new_pages, work, mask: None }];
        let prefill = Work::Prefill { start: 0, tokens, next: None, score: None };
        meet()?;
        self.launch(&Step { admitted: vec![admission], rows: row(vec![0], prefill) })?;
        meet()?;
        self.launch(&Step { admitted: Vec::new(), rows: row(Vec::new(), Work::Decode { max_position: length }) })?;
        for kind in ["prefill", "decode"] {
            if self.finish(WARM_UP_DEADLINE)?[0].not_finite {
                let fix = "check the checkpoint's weights and scales, and run `octavo doctor`";
                return Err(Error::Wrong(format!("the warm-up's {kind} step gave logits that are not finite; {fix}")));
            }
        }
        Ok(())
    }
}

/// One plan for ranks with the same layers, which fits and has passed the self-check on each card.
pub(super) fn choose_plan(
    gpus: &[Arc<Gpu>],
    program: &Program,
    settings: &GpuSettings,
    options: &PlanOptions,
) -> Result<Plan> {
    let capacity = settings.capacity(program)?;
    let inputs = PlanInputs { card: &gpus[0].card, program, step_tokens: capacity.step_tokens, options };
    let mut planned = Planned::new(inputs, &capacity)?;
    let footprint = planned.dry_run.footprint;
    for gpu in gpus {
        gpu.bind()?;
        count_pages(gpu, settings, &footprint, footprint.fixed_bytes())?;
    }
    planned.check(gpus, inputs, &capacity)?;
    Ok(planned.plan)
}

/// A plan, and what serving by it takes.
struct Planned {
    plan: Plan,
    dry_run: DryRun,
}

impl Planned {
    fn new(inputs: PlanInputs<'_>, capacity: &Capacity) -> Result<Self> {
        let plan = resolve(inputs)?;
        plan.to_string().lines().for_each(|line| tracing::info!("{line}"));
        Ok(Self { dry_run: DryRun::new(inputs.program, &plan, capacity)?, plan })
    }

    /// Plans again without whatever fails the self-check, until all passes on every card.
    fn check(&mut self, gpus: &[Arc<Gpu>], inputs: PlanInputs<'_>, capacity: &Capacity) -> Result<()> {
        let mut options = inputs.options.clone();
        // The ranks check their connection together, later.
        let is_local = |kernel: &&Kernel| !kernel.file.starts_with("comm/");
        while let Some(fault) =
            self_check::find_fault(gpus, inputs, &self.plan, &self.dry_run.launches.keys().filter(is_local).collect())?
        {
            options.faults.push(fault);
            *self = Self::new(PlanInputs { options: &options, ..inputs }, capacity)?;
        }
        Ok(())
    }
}

fn compile(gpu: &Gpu, kernels: &mut Kernels, dry_run: &DryRun, speaks: bool) -> Result<()> {
    let started = Instant::now();
    gpu.bind()?;
    kernels.prepare(dry_run.launches.values())?;
    if !speaks {
        return Ok(());
    }
    let files: BTreeSet<_> = dry_run.launches.keys().map(|kernel| kernel.file.trim_end_matches(".cu")).collect();
    let cache = kernels.compiler.cache.as_ref().map_or("nowhere".into(), |folder| format!("in {}", folder.display()));
    let (count, files) = (kernels.count(), Vec::from_iter(files).join(", "));
    tracing::info!("{count} kernels ready in {:.1?}, cached {cache}: {files}", started.elapsed());
    Ok(())
}

fn load(
    gpu: &Gpu,
    weights: &DeviceWeights,
    source: &dyn WeightSource,
    footprint: &Footprint,
    speaks: bool,
) -> Result<()> {
    let started = Instant::now();
    weights.load(gpu, source, speaks)?;
    if speaks {
        tracing::info!("{} of weights loaded in {:.1?}", gibibytes(footprint.weight_bytes), started.elapsed());
    }
    Ok(())
}

/// The KV pages that will fit once `coming_bytes` more are taken, or an error if none will.
fn count_pages(gpu: &Gpu, settings: &GpuSettings, footprint: &Footprint, coming_bytes: usize) -> Result<usize> {
    let free_bytes = gpu.free_bytes()?;
    let pages = footprint.pages(&gpu.card, settings, free_bytes.saturating_sub(coming_bytes));
    if pages > 0 {
        return Ok(pages);
    }
    let limit = match settings.kv_cache_bytes {
        Some(bytes) => format!("--kv-cache-memory-bytes {bytes}"),
        None => format!("--gpu-memory-utilization {}", settings.memory_utilization),
    };
    Err(Error::Setup(format!(
        "the model does not fit on {} with {limit}: weights take {}, working memory {} and each page of KV {} bytes, \
         and {} is free for them; change that flag, lower --max-num-batched-tokens and --max-num-seqs, or use a GPU \
         with more free memory",
        gpu.card,
        gibibytes(footprint.weight_bytes),
        gibibytes(footprint.working_bytes),
        footprint.kv_bytes_per_token * PAGE_TOKENS,
        gibibytes(free_bytes + footprint.fixed_bytes() - coming_bytes),
    )))
}

fn gibibytes(bytes: usize) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}
