//! Start-up: all that can refuse comes before the first weight is read, and nothing is left to compile afterwards.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use octavo_engine::{Admission, Capacity, Row, Step, Work};
use octavo_ops::{Program, WeightSource};
use octavo_resolver::{Facts, Plan, Preferences, resolve};

use super::lists::{Lists, Seat};
use super::pipeline::Pipeline;
use super::rehearsal::{Footprint, Rehearsal, graph_sizes};
use super::slots::MAX_DRAFTS;
use super::{GpuExecutor, Lane};
use crate::batch::PAGE_TOKENS;
use crate::checks::self_check;
use crate::driver::{Event, Gpu, Kernels};
use crate::error::{Error, Result};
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
        if program.rank.count > 1 {
            let fix = "pass --tensor-parallel-size 1, or --device cpu";
            return Err(Error::Setup(format!("this version of octavo runs a model on one GPU only; {fix}")));
        }
        let mut capacity = settings.capacity(program)?;
        let gpu = Gpu::open(settings.device)?;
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
        let (mut memory, mut kernels) = (Memory::on(&gpu), Kernels::new(&gpu)?);
        let weights = Weights::allocate(&mut memory, program)?;
        std::thread::scope(|scope| {
            let compiling = scope.spawn(|| {
                if overlaps {
                    planned.check(gpus, facts, &capacity)?;
                }
                compile(&gpu, &mut kernels, &planned.rehearsal)
            });
            let loaded = load(&gpu, &weights, source, &footprint);
            loaded.and(compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;

        let Planned { plan, rehearsal: Rehearsal { needs, footprint, .. } } = planned;
        let workspace = Workspace::new(&mut memory, needs)?;
        let model = Model::new(&mut memory, program, weights, &plan, capacity.step_tokens)?;
        kernels.run(&model.finishing)?;
        gpu.stream().finish()?;
        let mut pipeline = Pipeline::new(&mut memory, program, model, &capacity)?;
        capacity.pages = count_pages(&gpu, settings, &footprint, 0)?;
        pipeline.model.allocate_cache(&mut memory, capacity.pages)?;
        let kv_tokens = capacity.pages * PAGE_TOKENS;
        let (working, kv) = (gibibytes(footprint.working_bytes), gibibytes(kv_tokens * footprint.kv_bytes_per_token));
        tracing::info!("working memory takes {working}, and the KV cache {kv} for {kv_tokens} tokens");

        let (seats, idle, in_flight) = (vec![Seat::empty(); capacity.slots], Vec::new(), VecDeque::new());
        let mut executor =
            Self { gpu, plan, capacity, kernels, pipeline, workspace, seats, idle, in_flight, _memory: memory };
        executor.idle = (0..STEPS_IN_FLIGHT).map(|_| executor.new_lane()).collect::<Result<_>>()?;
        executor.warm_up()?;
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
            lane.graphs.push((size, self.kernels.capture(&queue.launches)?));
        }
        Ok(lane)
    }

    /// A short prefill and a decode, on the first page.
    fn warm_up(&mut self) -> Result<()> {
        let length = WARM_UP_TOKENS.min(self.capacity.step_tokens);
        let tokens: Vec<_> = (0..length).map(|token| (token % self.capacity.vocabulary) as u32).collect();
        let admission =
            Admission { slot: 0, tokens: tokens.as_slice().into(), prompt_len: length, sampling: Arc::default() };
        let row = |new_pages, work| vec![Row { slot: 0, new_pages, work, mask: None }];
        let prefill = Work::Prefill { start: 0, tokens, next: None, score: None };
        self.launch(&Step { admitted: vec![admission], rows: row(vec![0], prefill) })?;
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
        while let Some(fault) =
            self_check::find_fault(gpus, facts, &self.plan, &self.rehearsal.launches.keys().collect())?
        {
            preferences.faults.push(fault);
            *self = Self::new(Facts { preferences: &preferences, ..facts }, capacity)?;
        }
        Ok(())
    }
}

fn compile(gpu: &Gpu, kernels: &mut Kernels, rehearsal: &Rehearsal) -> Result<()> {
    let started = Instant::now();
    gpu.bind()?;
    kernels.prepare(rehearsal.launches.values())?;
    let files: BTreeSet<_> = rehearsal.launches.keys().map(|kernel| kernel.file.trim_end_matches(".cu")).collect();
    let cache = kernels.compiler.cache.as_ref().map_or("nowhere".into(), |folder| format!("in {}", folder.display()));
    let (count, files) = (kernels.count(), Vec::from_iter(files).join(", "));
    tracing::info!("{count} kernels ready in {:.1?}, cached {cache}: {files}", started.elapsed());
    Ok(())
}

fn load(gpu: &Gpu, weights: &Weights, source: &dyn WeightSource, footprint: &Footprint) -> Result<()> {
    let started = Instant::now();
    weights.load(gpu, source)?;
    tracing::info!("{} of weights loaded in {:.1?}", gibibytes(footprint.weight_bytes), started.elapsed());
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
