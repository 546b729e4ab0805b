//! Start-up: all that can refuse comes before the first weight is read, and nothing is left to compile afterwards.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use octavo_engine::{Admission, Capacity, Row, Step, Work};
use octavo_ops::{Program, WeightSource};
use octavo_resolver::{Facts, Layer, Plan, Preferences, resolve};

use super::lists::{Lists, Seat};
use super::pipeline::Pipeline;
use super::rehearsal::{Footprint, Rehearsal, graph_sizes};
use super::slots::MAX_DRAFTS;
use super::{GpuExecutor, Lane};
use crate::batch::PAGE_TOKENS;
use crate::checks::self_check;
use crate::driver::{Event, Gpu, Kernels};
use crate::error::{Error, Result};
use crate::group::{Link, Member};
use crate::launch::Kernel;
use crate::memory::Memory;
use crate::model::{Model, Weights};
use crate::queue::{Queue, Workspace};
use crate::sampling::Report;

const STEPS_IN_FLIGHT: usize = 2;
/// Kernels put tokens along grid dimensions that end just past this.
const MAX_STEP_TOKENS: usize = 1 << 15;
const WARM_UP_TOKENS: usize = 12;
const WARM_UP_DEADLINE: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct Settings {
    pub device: usize,
    pub slots: usize,
    pub step_tokens: usize,
    pub context_tokens: usize,
    pub draft_tokens: usize,
    /// The share of the card's memory that weights, working memory and the KV cache may take together.
    pub memory_utilization: f64,
    /// Outranks `memory_utilization`.
    pub kv_cache_bytes: Option<usize>,
}

impl Settings {
    /// With no pages yet.
    pub(super) fn capacity(&self, program: &Program) -> Result<Capacity> {
        let Self { slots, step_tokens, context_tokens, draft_tokens, .. } = *self;
        let most_drafts = if program.draft.is_some() { MAX_DRAFTS } else { 0 };
        let limits = [
            ("num_speculative_tokens", draft_tokens, 0, most_drafts),
            ("--max-num-seqs", slots, 1, MAX_STEP_TOKENS),
            ("--max-num-batched-tokens", step_tokens, 1 + draft_tokens, MAX_STEP_TOKENS),
            ("--max-model-len", context_tokens, 1, 1 << 24),
        ];
        if let Some((name, value, least, most)) = limits.iter().find(|(_, it, least, most)| it < least || it > most) {
            return Err(Error::Setup(format!("{name} is {value}, and on a GPU it must be from {least} to {most}")));
        }
        let (page_tokens, vocabulary) = (PAGE_TOKENS, program.vocabulary);
        Ok(Capacity { pages: 0, page_tokens, slots, step_tokens, context_tokens, vocabulary, draft_tokens })
    }
}

impl GpuExecutor {
    /// Call it on the thread that will submit the steps.
    pub fn start(
        program: &Program,
        source: &dyn WeightSource,
        settings: &Settings,
        preferences: &Preferences,
    ) -> Result<Self> {
        assert_eq!(program.rank.count, 1, "`GpuRanks` starts several ranks");
        let (capacity, gpu) = (settings.capacity(program)?, Gpu::open(settings.device)?);
        let facts = Facts { card: &gpu.card, program, step_tokens: capacity.step_tokens, preferences };
        let mut planned = Planned::new(facts, &capacity)?;
        let footprint = planned.rehearsal.footprint;
        count_pages(&gpu, settings, &footprint, footprint.fixed_bytes())?;

        // The self-check runs while the weights load if both fit, and has ended before the KV cache is sized.
        let gpus = std::slice::from_ref(&gpu);
        let overlaps = gpu.free_bytes()? >= footprint.fixed_bytes() + self_check::bytes(program);
        if !overlaps {
            planned.check(gpus, facts, &capacity)?;
        }
        let meanwhile = |planned: &mut Planned| if overlaps { planned.check(gpus, facts, &capacity) } else { Ok(()) };
        Self::load(gpu.clone(), None, program, source, settings, planned, meanwhile)
    }

    /// One of several ranks, on its own thread, with the plan from [`choose_plan`].
    pub(super) fn start_rank(
        member: &Member,
        program: &Program,
        source: &dyn WeightSource,
        settings: &Settings,
        plan: Plan,
    ) -> Result<Self> {
        member.gpu.bind()?;
        // Routers and some projections run whole on every rank, and must give the same bits.
        let layers = plan.layers.iter().filter(|it| !it.layer.is_experts() && it.layer != Layer::head(program));
        let choices = Vec::from_iter(layers.flat_map(|planned| &planned.ranges).map(|range| range.choice));
        if !member.all_agree(format!("{:?}", (plan.card.capability, plan.card.sms, plan.fp8_cache, choices)))? {
            let fix = "give all nodes the same kind of GPU, --moe-backend, --kv-cache-dtype and --tuned-config";
            return Err(Error::Setup(format!("the ranks' kernel plans differ; {fix}")));
        }
        let link = member.connect()?;
        if plan.batch_invariant && link.nccl.is_some() {
            return Err(Error::Setup("--batch-invariant cannot be kept with NCCL, whose order of sums varies".into()));
        }
        let rehearsal = Rehearsal::in_group(Some(link.group), program, &plan, &settings.capacity(program)?)?;
        let planned = Planned { plan, rehearsal };
        Self::load(member.gpu.clone(), Some((member, link)), program, source, settings, planned, |_| Ok(()))
    }

    /// `meanwhile` runs while the weights load, and may change the plan.
    fn load(
        gpu: Arc<Gpu>,
        group: Option<(&Member, Link)>,
        program: &Program,
        source: &dyn WeightSource,
        settings: &Settings,
        mut planned: Planned,
        meanwhile: impl FnOnce(&mut Planned) -> Result<()> + Send,
    ) -> Result<Self> {
        let ((member, link), mut capacity) = (group.unzip(), settings.capacity(program)?);
        let meet = || member.map_or(Ok(()), |member| member.team.meet());
        let (speaks, footprint) = (member.is_none_or(Member::is_first), planned.rehearsal.footprint);
        let (mut memory, mut kernels) = (Memory::on(&gpu), Kernels::new(&gpu)?);
        kernels.nccl = link.as_ref().and_then(|link| link.nccl);
        let weights = Weights::allocate(&mut memory, program)?;
        std::thread::scope(|scope| {
            let compiling = scope.spawn(|| {
                meanwhile(&mut planned)?;
                compile(&gpu, &mut kernels, &planned.rehearsal, speaks)
            });
            let loaded = load(&gpu, &weights, source, &footprint, speaks);
            loaded.and(compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;

        let Planned { plan, rehearsal: Rehearsal { needs, footprint, .. } } = planned;
        let mut workspace = Workspace::new(&mut memory, needs)?;
        workspace.group = link.as_ref().map(|link| link.group);
        let model = Model::new(&mut memory, program, weights, &plan, capacity.step_tokens)?;
        kernels.run(&model.finishing)?;
        gpu.stream().finish()?;
        let mut pipeline = Pipeline::new(&mut memory, program, model, &capacity)?;
        // Ranks that share a card must all see the same free memory.
        meet()?;
        capacity.pages = count_pages(&gpu, settings, &footprint, 0)?;
        meet()?;
        pipeline.model.allocate_cache(&mut memory, capacity.pages)?;
        let kv_tokens = capacity.pages * PAGE_TOKENS;
        let (working, kv) = (gibibytes(footprint.working_bytes), gibibytes(kv_tokens * footprint.kv_bytes_per_token));
        if speaks {
            tracing::info!("working memory takes {working}, and the KV cache {kv} for {kv_tokens} tokens");
        }

        let (seats, idle, in_flight) = (vec![Seat::empty(); capacity.slots], Vec::new(), VecDeque::new());
        let mut executor = Self {
            gpu,
            rank: program.rank.index,
            plan,
            capacity,
            kernels,
            pipeline,
            workspace,
            seats,
            idle,
            in_flight,
            link,
            _memory: memory,
        };
        executor.idle = (0..STEPS_IN_FLIGHT).map(|_| executor.new_lane()).collect::<Result<_>>()?;
        executor.warm_up(|| Ok(meet()?))?;
        Ok(executor)
    }

    fn new_lane(&self) -> Result<Lane> {
        let mut lane = Lane {
            inbox: self.gpu.pinned(self.workspace.size.table_bytes)?,
            sampled: self.gpu.pinned(self.capacity.step_tokens * size_of::<i32>())?,
            reports: self.gpu.pinned(self.capacity.step_tokens * size_of::<Report>())?,
            done: Event::new()?,
            graphs: Vec::new(),
        };
        for size in graph_sizes(&self.capacity) {
            let lists = Lists::new(&[], size, &[], &self.capacity);
            let mut queue = Queue::new(&self.gpu.card, self.workspace);
            self.pipeline.step(&mut queue, &lists, self.capacity.draft_tokens, lane.addresses());
            let graph = self.kernels.capture(&queue.launches)?;
            lane.graphs.push((size, if self.link.is_some() { graph.uploaded()? } else { graph }));
        }
        Ok(lane)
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
    settings: &Settings,
    preferences: &Preferences,
) -> Result<Plan> {
    let capacity = settings.capacity(program)?;
    let facts = Facts { card: &gpus[0].card, program, step_tokens: capacity.step_tokens, preferences };
    let mut planned = Planned::new(facts, &capacity)?;
    let footprint = planned.rehearsal.footprint;
    for gpu in gpus {
        gpu.bind()?;
        count_pages(gpu, settings, &footprint, footprint.fixed_bytes())?;
    }
    planned.check(gpus, facts, &capacity)?;
    Ok(planned.plan)
}

/// A plan, and what serving by it takes.
struct Planned {
    plan: Plan,
    rehearsal: Rehearsal,
}

impl Planned {
    fn new(facts: Facts<'_>, capacity: &Capacity) -> Result<Self> {
        let plan = resolve(facts)?;
        plan.to_string().lines().for_each(|line| tracing::info!("{line}"));
        Ok(Self { rehearsal: Rehearsal::new(facts.program, &plan, capacity)?, plan })
    }

    /// Plans again without whatever fails the self-check, until all passes on every card.
    fn check(&mut self, gpus: &[Arc<Gpu>], facts: Facts<'_>, capacity: &Capacity) -> Result<()> {
        let mut preferences = facts.preferences.clone();
        // The ranks check their connection together, later.
        let is_local = |kernel: &&Kernel| !kernel.file.starts_with("group/");
        while let Some(fault) =
            self_check::find_fault(gpus, facts, &self.plan, &self.rehearsal.launches.keys().filter(is_local).collect())?
        {
            preferences.faults.push(fault);
            *self = Self::new(Facts { preferences: &preferences, ..facts }, capacity)?;
        }
        Ok(())
    }
}

fn compile(gpu: &Gpu, kernels: &mut Kernels, rehearsal: &Rehearsal, speaks: bool) -> Result<()> {
    let started = Instant::now();
    gpu.bind()?;
    kernels.prepare(rehearsal.launches.values())?;
    if !speaks {
        return Ok(());
    }
    let files: BTreeSet<_> = rehearsal.launches.keys().map(|kernel| kernel.file.trim_end_matches(".cu")).collect();
    let cache = kernels.compiler.cache.as_ref().map_or("nowhere".into(), |folder| format!("in {}", folder.display()));
    let (count, files) = (kernels.count(), Vec::from_iter(files).join(", "));
    tracing::info!("{count} kernels ready in {:.1?}, cached {cache}: {files}", started.elapsed());
    Ok(())
}

fn load(gpu: &Gpu, weights: &Weights, source: &dyn WeightSource, footprint: &Footprint, speaks: bool) -> Result<()> {
    let started = Instant::now();
    weights.load(gpu, source, speaks)?;
    if speaks {
        tracing::info!("{} of weights loaded in {:.1?}", gibibytes(footprint.weight_bytes), started.elapsed());
    }
    Ok(())
}

/// The KV pages that will fit once `coming_bytes` more are taken, or an error if none will.
fn count_pages(gpu: &Gpu, settings: &Settings, footprint: &Footprint, coming_bytes: usize) -> Result<usize> {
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
