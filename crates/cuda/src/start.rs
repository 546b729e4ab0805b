//! Start-up, which puts the other folders together: plan, measure, check, and only then serve.
//!
//! All that can refuse a model comes before its first weight is read. A kernel that fails its check on any rank of any
//! node leaves the plans of all of them.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use octavo_distributed::FanOut;
use octavo_ops::{Program, WeightSource};
use octavo_protocol::{Capacity, DeviceError, Executor, RowMasks, RowOutput, Step};
use octavo_resolver::{
    CommBackend, Fault, GemmProblem, KernelFamily, Plan, PlanInputs, PlanOptions, TunedConfig, resolve,
};

use crate::driver::{Gpu, driver_version, versions};
use crate::error::{Error, Result};
use crate::jit::Compiler;
use crate::ops::comm::RankGroup;
use crate::runtime::{Communicator, GpuExecutor, GpuSettings, HostPool, Placement, RankPlan};
use crate::tune::first_start::measured_config;
use crate::verify::{comm, self_check};

pub struct Started {
    pub executor: Box<dyn Executor>,
    /// The plan of each kind of rank in this process.
    pub plans: Vec<Plan>,
}

/// Finds what would stop [`start`] whatever the weights hold: the cards, the driver, the libraries and the fit.
pub fn check_machine(
    programs: &[Program],
    placement: &Placement,
    settings: &GpuSettings,
    options: &PlanOptions,
) -> Result<()> {
    Planner::new(programs, placement, settings, options, false).map(drop)
}

/// Starts this process's ranks, one on each of the placement's devices. Call it on the thread that will submit steps.
pub fn start(
    ranks: Vec<(Program, impl WeightSource + Send + 'static)>,
    placement: &Placement,
    settings: &GpuSettings,
    options: &PlanOptions,
) -> Result<Started> {
    let (programs, sources): (Vec<_>, Vec<_>) = ranks.into_iter().unzip();
    let mut planner = Planner::new(&programs, placement, settings, options, true)?;
    planner.measure_if_untuned()?;
    planner.log_plans();
    let mut host_pools = HostPool::for_each_rank(&programs, &planner.gpus[0], &planner.plan_of(0), settings)?;
    let executor: Box<dyn Executor> = match programs[0].rank.count {
        1 => HostPool::attach(host_pools.remove(0), start_alone(&mut planner, &sources[0])?, |it| it)?,
        _ => Box::new(start_group(&mut planner, sources, host_pools)?),
    };
    Ok(Started { executor, plans: planner.kinds.iter().map(|kind| kind.rank_plan.plan.clone()).collect() })
}

/// The self-check runs while the weights load if the card has room for both, and ends before the KV cache is sized.
fn start_alone(planner: &mut Planner, source: &dyn WeightSource) -> Result<GpuExecutor> {
    let Planner { programs, settings, .. } = *planner;
    let context = planner.placement.contexts(&planner.gpus).remove(0);
    let both_bytes = planner.plan_of(0).footprint.fixed_bytes() + self_check::bytes(&programs[0]);
    let overlaps = context.gpu.free_bytes()? >= both_bytes;
    if !overlaps {
        planner.check_kernels()?;
    }
    let fp8_kv_cache = planner.plan_of(0).plan.fp8_kv_cache;
    GpuExecutor::load(&context, None, &programs[0], source, settings, fp8_kv_cache, || {
        if overlaps {
            planner.check_kernels()?;
        }
        Ok(planner.plan_of(0))
    })
}

fn start_group(
    planner: &mut Planner,
    sources: Vec<impl WeightSource + Send + 'static>,
    mut host_pools: Vec<Option<HostPool>>,
) -> Result<FanOut> {
    let communicators = loop {
        planner.check_kernels()?;
        planner.ensure_ranks_agree()?;
        match planner.connect()? {
            Ok(communicators) => break communicators,
            Err(fault) => planner.plan_without(vec![fault])?,
        }
    };
    tracing::info!("{} ranks are joined by {}", planner.programs[0].rank.count, communicators[0].describe());
    if !planner.settings.uses_graphs(communicators[0].nccl.is_some()) {
        tracing::info!("--enforce-eager: every step is launched directly, with no CUDA graph");
    }
    let mut starts = Vec::new();
    let contexts = planner.placement.contexts(&planner.gpus);
    for ((context, mut communicator), source) in contexts.into_iter().zip(communicators).zip(sources) {
        communicator.set_peer_wait(planner.placement.peer_wait);
        let program = planner.programs[context.index].clone();
        let rank_plan = planner.plan_of(context.index);
        let settings = planner.settings.clone();
        let host_pool = host_pools[context.index].take();
        starts.push((program.rank.index, move || {
            let fp8_kv_cache = rank_plan.plan.fp8_kv_cache;
            let loaded =
                GpuExecutor::load(&context, Some(communicator), &program, &source, &settings, fp8_kv_cache, || {
                    Ok(rank_plan)
                });
            let never_freed = |executor| NeverFreed(ManuallyDrop::new(executor));
            loaded
                .and_then(|executor| HostPool::attach(host_pool, executor, never_freed))
                .map_err(|it| DeviceError(it.to_string()))
        }));
    }
    Ok(FanOut::spawn(starts).map_err(|error| Error::Setup(error.0))?.in_groups_of(planner.programs[0].mesh.tp))
}

/// Ranks whose GEMMs are the same, and which therefore share a plan. They differ where one has a shared expert to
/// itself, or a shorter part of the vocabulary.
struct RankKind {
    /// Among the ranks of this process.
    members: Vec<usize>,
    rank_plan: Arc<RankPlan>,
}

/// Holds the plans of this process's ranks, and makes them again as kernels fail their checks.
struct Planner<'a> {
    programs: &'a [Program],
    placement: &'a Placement,
    settings: &'a GpuSettings,
    gpus: Vec<Arc<Gpu>>,
    options: PlanOptions,
    kinds: Vec<RankKind>,
}

impl<'a> Planner<'a> {
    fn new(
        programs: &'a [Program],
        placement: &'a Placement,
        settings: &'a GpuSettings,
        options: &PlanOptions,
        logs: bool,
    ) -> Result<Self> {
        settings.capacity(&programs[0])?;
        let gpus = placement.open()?;
        let compiler = Compiler::new(gpus[0].card.hardware())?;
        compiler.ensure_suits(gpus[0].card.hardware())?;
        if programs[0].rank.count > 1 {
            driver_version().into_iter().try_for_each(versions::check_timers)?;
        }
        let mut options = PlanOptions { ranks_share_cards: gpus[0].sharers > 1, ..options.clone() };
        if options.no_custom_all_reduce.is_none()
            && let Err(reason) = Communicator::enable_peer_access(&gpus)
        {
            if logs {
                tracing::warn!("NCCL takes over, since {reason}");
            }
            options.no_custom_all_reduce = Some(reason);
        }
        if logs {
            let (major, minor) = compiler.nvrtc.version;
            tracing::info!("compiling with NVRTC {major}.{minor}, {}", compiler.nvrtc.path.display());
            if options.no_custom_all_reduce.is_none() {
                Communicator::warn_of_slow_links(&gpus);
            }
        }
        let mut planner = Self { programs, placement, settings, gpus, options, kinds: Vec::new() };
        planner.plan()?;
        planner.ensure_fits().map(|()| planner)
    }

    fn ensure_fits(&self) -> Result<()> {
        for (index, gpu) in self.gpus.iter().enumerate() {
            gpu.bind()?;
            self.plan_of(index).footprint.ensure_fits(gpu, self.settings)?;
        }
        Ok(())
    }

    /// The first node measures for all, so that all end with one plan.
    fn measure_if_untuned(&mut self) -> Result<()> {
        let PlanOptions { tune_limit, batch_invariant, .. } = self.options;
        let is_wanted = !tune_limit.is_zero() && !batch_invariant;
        let kinds = Vec::from_iter(self.kinds.iter().map(|it| (&self.programs[it.members[0]], &it.rank_plan.plan)));
        let own = match is_wanted && self.programs[0].rank.index == 0 {
            true => measured_config(&self.gpus[0], &kinds, tune_limit)?,
            false => None,
        };
        let shared = self.placement.gather_from_nodes(own.iter().map(TunedConfig::to_json).collect())?;
        let Some(text) = shared.first() else { return Ok(()) };
        self.options.measured = Some(own.map_or_else(|| TunedConfig::parse("the first node's cache", text), Ok)?);
        self.plan()?;
        self.ensure_fits()
    }

    /// Resolves and logs every kind's plan, leaving out these faults' kernels as well as those of earlier ones.
    fn plan_without(&mut self, faults: Vec<Fault>) -> Result<()> {
        self.options.faults.extend(faults);
        self.plan().map(|()| self.log_plans())
    }

    fn plan(&mut self) -> Result<()> {
        let problems = Vec::from_iter(self.programs.iter().map(GemmProblem::all));
        let members_like =
            |rank: usize| Vec::from_iter((0..problems.len()).filter(|&it| problems[it] == problems[rank]));
        let kinds = (0..problems.len()).map(members_like).enumerate().filter(|(rank, members)| members[0] == *rank);
        self.kinds = kinds.map(|(_, members)| self.plan_kind(members)).collect::<Result<_>>()?;
        Ok(())
    }

    fn plan_kind(&self, members: Vec<usize>) -> Result<RankKind> {
        let program = &self.programs[members[0]];
        let gpu = &self.gpus[members[0]];
        let step_tokens = self.settings.step_tokens;
        let plan = resolve(PlanInputs { card: &gpu.card, program, step_tokens, options: &self.options })?;
        if let Some(comm) = plan.comm.as_ref().filter(|comm| comm.backend == CommBackend::Nccl) {
            Communicator::ensure_suits_nccl(gpu).map_err(|error| nccl_is_needed(&comm.source, &error))?;
        }
        Ok(RankKind { members, rank_plan: Arc::new(RankPlan::new(program, plan, self.settings)?) })
    }

    fn log_plans(&self) {
        for RankKind { members, rank_plan } in &self.kinds {
            if rank_plan.plan.comm.is_some() {
                let ranks = Vec::from_iter(members.iter().map(|&member| self.programs[member].rank.index));
                tracing::info!("planning for ranks {ranks:?}");
            }
            rank_plan.plan.to_string().lines().for_each(|line| tracing::info!("{line}"));
        }
    }

    fn plan_of(&self, rank: usize) -> Arc<RankPlan> {
        self.kinds.iter().find(|kind| kind.members.contains(&rank)).expect("every rank has a kind").rank_plan.clone()
    }

    fn exchanges(&self) -> Vec<comm::Exchange> {
        comm::exchanges_for(&self.programs[0], self.kinds.iter().map(|kind| &*kind.rank_plan))
    }

    /// Plans again without whatever fails the self-check, until all passes on every card of every node.
    fn check_kernels(&mut self) -> Result<()> {
        loop {
            let own = self.find_fault()?.map(|fault| serde_json::json!(fault).to_string());
            let mut faults: Vec<Fault> = Vec::new();
            for text in self.placement.gather_from_nodes(Vec::from_iter(own))? {
                let damaged = |_| Error::Setup("another node's report of its self-check is damaged".into());
                let fault: Fault = serde_json::from_str(&text).map_err(damaged)?;
                if faults.iter().all(|known| known.family != fault.family) {
                    tracing::warn!(
                        "{} failed the self-check, and is left out of the plan: {}",
                        fault.family,
                        fault.reason
                    );
                    faults.push(fault);
                }
            }
            if faults.is_empty() {
                return Ok(());
            }
            self.plan_without(faults)?;
        }
    }

    fn find_fault(&self) -> Result<Option<Fault>> {
        for RankKind { members, rank_plan } in &self.kinds {
            let checklist = self_check::Checklist::new(&self.programs[members[0]], rank_plan, &self.exchanges())?;
            let gpus = Vec::from_iter(members.iter().map(|&member| &*self.gpus[member]));
            if let Some(fault) = checklist.run(&gpus, self.options.strict_kernels)? {
                return Ok(Some(fault));
            }
        }
        Ok(None)
    }

    /// Routers and some projections run whole on every rank, and must give the same bits. Data-parallel ranks must
    /// also agree on when their experts take FP8.
    fn ensure_ranks_agree(&self) -> Result<()> {
        let fingerprint = |RankKind { members, rank_plan }: &RankKind| {
            let plan = &rank_plan.plan;
            let lm_head = GemmProblem::head(&self.programs[members[0]]);
            let is_dp = self.programs[0].mesh.dp > 1;
            let alike = plan.gemms.iter().filter(|gemm| is_dp || !gemm.problem.is_experts() && gemm.problem != lm_head);
            let choices = Vec::from_iter(alike.flat_map(|gemm| &gemm.ranges).map(|range| range.choice));
            format!("{:?}", (plan.card.capability, plan.card.sms, plan.fp8_kv_cache, choices))
        };
        let fingerprints = self.placement.gather_from_nodes(self.kinds.iter().map(fingerprint).collect())?;
        if fingerprints.windows(2).any(|pair| pair[0] != pair[1]) {
            let fix = "give all nodes the same kind of GPU, --moe-backend, --kv-cache-dtype and --tuned-config";
            return Err(Error::Setup(format!("the ranks' kernel plans differ; {fix}")));
        }
        Ok(())
    }

    /// Connects the ranks as the plan says, and checks the collectives that they will launch. The inner error is a
    /// fault of our own collectives, for which NCCL may stand in.
    fn connect(&self) -> Result<Result<Vec<Communicator>, Fault>> {
        let comm_plan = self.plan_of(0).plan.comm.clone().expect("a plan for several ranks has collectives");
        let groups = Vec::from_iter(self.programs.iter().map(|program| RankGroup::unconnected(program, &comm_plan)));
        let exchanges = self.exchanges();
        let is_nccl = comm_plan.backend == CommBackend::Nccl;
        let with_graphs = self.settings.uses_graphs(is_nccl);
        let verdicts = self.placement.on_each_rank(&self.gpus, move |context| {
            let communicator = Communicator::connect(context, groups[context.index])?;
            Ok(comm::Stress::at_start_up(&exchanges, with_graphs).run(context, &communicator)?.map(|_| communicator))
        });
        let verdicts =
            verdicts.map_err(|error| if is_nccl { nccl_is_needed(&comm_plan.source, &error) } else { error })?;
        let reason = match verdicts.into_iter().collect() {
            Ok(communicators) => return Ok(Ok(communicators)),
            Err(reason) => reason,
        };
        if is_nccl {
            return Err(Error::Wrong(format!("NCCL failed its check: {reason}; run with NCCL_DEBUG=INFO")));
        }
        let collective = if comm_plan.dispatches { "dispatch" } else { "all-reduce" };
        let failure = format!("our own {collective} failed its check: {reason}");
        if self.options.strict_kernels {
            return Err(Error::Wrong(format!("{failure}; {}", self_check::STRICT)));
        }
        tracing::warn!("NCCL takes over, since {failure}");
        Ok(Err(Fault { family: KernelFamily::CustomAllReduce, reason }))
    }
}

fn nccl_is_needed(reason: &str, obstacle: &Error) -> Error {
    Error::Setup(format!("NCCL is needed, since {reason}; but {obstacle}"))
}

/// A rank whose memory outlives it, since its peers may still be writing there.
struct NeverFreed(ManuallyDrop<GpuExecutor>);

impl Executor for NeverFreed {
    fn capacity(&self) -> Capacity {
        self.0.capacity()
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.0.submit(step)
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        self.0.supply_masks(masks)
    }

    fn collect(&mut self, deadline: Duration) -> Result<Vec<RowOutput>, DeviceError> {
        self.0.collect(deadline)
    }
}
