//! Sizes the KV cache, and starts each rank behind a [`FanOut`].

use std::num::NonZero;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use octavo_distributed::{FanOut, NodeGroup, catch_panic};
use octavo_ops::{KvSpec, PackedPages, Program, WeightSource};
use octavo_protocol::{Capacity, DeviceError, Executor, HostRegion, RowMasks, RowOutput, Step, Transfer, TransferEnd};
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::gemm::Arithmetic;
use crate::group::Group;
use crate::interpreter::Interpreter;
use crate::kernels::Isa;
use crate::kernels::attention::PAGE_TOKENS;
use crate::kv_cache::page_bytes;
use crate::memory;
use crate::offload::{self, HostPool};
use crate::worker::Worker;

/// The KV cache's size on a system that does not say how much memory is free.
const FALLBACK_KV_BYTES: usize = 4 << 30;

#[derive(Clone, Copy, Debug)]
pub struct CpuSettings {
    /// Keeps the KV cache and the GEMMs' inputs in f32, where they would be bf16.
    pub float32: bool,
    pub max_num_seqs: usize,
    pub step_tokens: usize,
    pub context_tokens: usize,
    /// The most drafts for a decode row. The programs' draft layer makes them, if they have one.
    pub draft_tokens: usize,
    /// The KV cache's size for all ranks together. The default is half of the memory that the weights leave free.
    pub kv_cache_bytes: Option<usize>,
    /// `--kv-offloading-size`, or zero.
    pub offload_bytes: usize,
}

type Outcome = Result<Vec<RowOutput>, DeviceError>;

pub struct CpuExecutor(FanOut);

impl CpuExecutor {
    /// Loads every rank of a model. The cores, or `RAYON_NUM_THREADS` of them, are divided among the ranks.
    pub fn new(
        ranks: Vec<(Program, impl WeightSource + Send + 'static)>,
        settings: CpuSettings,
    ) -> Result<Self, DeviceError> {
        Self::among(None, ranks, settings)
    }

    /// Loads this node's ranks of a model that may span other `nodes`.
    pub fn among(
        nodes: Option<Arc<dyn NodeGroup>>,
        ranks: Vec<(Program, impl WeightSource + Send + 'static)>,
        settings: CpuSettings,
    ) -> Result<Self, DeviceError> {
        let programs: Vec<&Program> = ranks.iter().map(|(program, _)| program).collect();
        let (host_pools, host_bytes) = HostPool::for_each_rank(&programs, &settings)?;
        let available = memory::available(Path::new("/")).map(|available| available.saturating_sub(host_bytes));
        let capacity = capacity(&programs, &settings, available)?;
        let mesh = programs[0].mesh;
        let groups = Group::connect(&programs, nodes);
        let arithmetic = Arithmetic { isa: Isa::best(), float32: settings.float32 };
        let threads = (cores() / ranks.len()).max(1);
        tracing::info!("running on {} CPU threads with {}", threads * ranks.len(), arithmetic.isa.name());

        let starts = ranks.into_iter().zip(groups).zip(host_pools).map(|(((program, source), group), host_pool)| {
            let rank = program.rank.index;
            let start = move || {
                let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(move |_| format!("cpu-{rank}"));
                let pool = pool.build().map_err(failure)?;
                let runs_draft_layer = capacity.draft_tokens > 0 && program.draft.is_some();
                let model = pool.install(|| Interpreter::load(program, &source, group, arithmetic, capacity.pages));
                pool.broadcast(|_| memory::keep_freed_buffers());
                let model = model.map_err(failure)?;
                let layers = model.kv_pages();
                let worker = Worker::new(model, capacity.max_num_seqs, runs_draft_layer);
                let executor = CpuRank::start(rank, capacity, capacity.slots(mesh.dp_rank(rank).index), pool, worker)?;
                offload::attach(executor, layers, host_pool)
            };
            (rank, start)
        });
        Ok(Self(FanOut::spawn(starts.collect())?.in_groups_of(mesh.tp)))
    }
}

impl Executor for CpuExecutor {
    fn capacity(&self) -> Capacity {
        self.0.capacity()
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        self.0.submit(step)
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        self.0.supply_masks(masks)
    }

    fn collect(&mut self, deadline: Duration) -> Outcome {
        self.0.collect(deadline)
    }

    fn transfer(&mut self, transfers: &[Transfer]) -> Result<Vec<TransferEnd>, DeviceError> {
        self.0.transfer(transfers)
    }

    fn host_regions(&self) -> Vec<HostRegion> {
        self.0.host_regions()
    }
}

/// One rank. Its steps run on a further thread, as a GPU's run on a stream, so that `submit` need not wait for them and
/// `collect` can give up on them.
struct CpuRank {
    capacity: Capacity,
    /// Those of its data-parallel rank.
    slots: Range<usize>,
    /// Which of the newest step's masks are for those slots.
    own_masks: Range<usize>,
    steps: Sender<Step>,
    masks: Sender<Vec<RowMasks>>,
    outcomes: Receiver<Outcome>,
}

impl CpuRank {
    fn start(
        rank: usize,
        capacity: Capacity,
        slots: Range<usize>,
        pool: ThreadPool,
        mut worker: Worker,
    ) -> Result<Self, DeviceError> {
        let (steps, queued) = channel();
        let (masks, mut supplied) = channel();
        let (report, outcomes) = channel();
        let failed = move |error| DeviceError(format!("CPU rank {rank} failed: {error}"));
        let run = move || {
            for step in queued {
                let supplied = &mut supplied;
                // The wait ends with the executor too, and nothing reads the outcome then.
                let await_masks = move || supplied.recv().unwrap_or_default();
                let outcome = catch_panic(rank, || pool.install(|| worker.step(&step, await_masks)).map_err(failed));
                let has_failed = outcome.is_err();
                if report.send(outcome).is_err() || has_failed {
                    return;
                }
            }
        };
        std::thread::Builder::new().name(format!("cpu-steps-{rank}")).spawn(run).map_err(failure)?;
        Ok(Self { capacity, slots, own_masks: 0..0, steps, masks, outcomes })
    }
}

impl Executor for CpuRank {
    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn submit(&mut self, step: &Step) -> Result<(), DeviceError> {
        let part;
        (part, self.own_masks) = step.part(self.slots.clone());
        // A rank that has stopped has left its reason for `collect`.
        let _ = self.steps.send(part.into_owned());
        Ok(())
    }

    fn supply_masks(&mut self, masks: &[RowMasks]) -> Result<(), DeviceError> {
        if !self.own_masks.is_empty() {
            let _ = self.masks.send(masks[self.own_masks.clone()].to_vec());
        }
        Ok(())
    }

    fn collect(&mut self, deadline: Duration) -> Outcome {
        self.outcomes.recv_timeout(deadline).map_err(|error| match error {
            RecvTimeoutError::Timeout => DeviceError(format!("a step on the CPU took over {deadline:?}")),
            RecvTimeoutError::Disconnected => DeviceError("the CPU's ranks have stopped".into()),
        })?
    }
}

fn capacity(programs: &[&Program], settings: &CpuSettings, available: Option<usize>) -> Result<Capacity, DeviceError> {
    let &CpuSettings { max_num_seqs, step_tokens, context_tokens, draft_tokens, .. } = settings;
    let Some(first) = programs.first() else {
        return Err(DeviceError("the CPU needs at least one rank".into()));
    };
    let weight_bytes: usize = programs.iter().map(|program| Interpreter::weight_bytes(program)).sum();
    let page_bytes: usize = programs.iter().map(|program| page_bytes(program, settings.float32)).sum();

    let spare = available.map(|available| available.saturating_sub(weight_bytes));
    let kv_bytes = settings.kv_cache_bytes.or(spare.map(|spare| spare / 2)).unwrap_or(FALLBACK_KV_BYTES);
    if let Some(available) =
        available.filter(|&available| weight_bytes.saturating_add(kv_bytes.max(page_bytes)) > available)
    {
        let weights = gibibytes(weight_bytes);
        let free = gibibytes(available);
        return Err(DeviceError(if weight_bytes + page_bytes > available {
            format!(
                "the model does not fit: its weights need {weights} and {free} of memory is free; serve a smaller one"
            )
        } else {
            let cache = gibibytes(kv_bytes);
            format!(
                "{weights} of weights and a KV cache of {cache} do not fit in the {free} of memory that is free; lower --kv-cache-memory-bytes"
            )
        }));
    }
    if kv_bytes < page_bytes {
        return Err(DeviceError(format!(
            "--kv-cache-memory-bytes is {kv_bytes}, but one page takes {page_bytes} bytes"
        )));
    }
    let pages = (kv_bytes / page_bytes).min(u32::MAX as usize);
    let vocabulary = first.vocabulary;
    Ok(Capacity {
        dp_ranks: first.mesh.dp,
        pages,
        page_tokens: PAGE_TOKENS * first.mesh.dcp,
        host_pages: 0,
        max_num_seqs,
        step_tokens,
        context_tokens,
        vocabulary,
        draft_tokens,
        window: KvSpec::of(first).window,
        window_parts: PackedPages::of(first, PAGE_TOKENS).map_or(1, |packed| packed.window_parts),
        pausable_layers: None,
    })
}

fn cores() -> usize {
    let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok());
    asked.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get)
}

pub(crate) fn gibibytes(bytes: usize) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

pub(crate) fn failure(error: impl std::fmt::Display) -> DeviceError {
    DeviceError(error.to_string())
}
