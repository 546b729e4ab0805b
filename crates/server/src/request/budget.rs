//! The memory that requests may take before they are queued: their bodies, and the work of preparing them.
//!
//! Bodies go in lanes by size. Each lane has its own share, so that no request waits behind a much larger one. Grammars go
//! in lanes by what they have cost so far, since their size says little of that.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::threads::LaneThreads;
use crate::Limits;
use crate::allocator::release_freed_memory;
use crate::error::{ApiError, Result};
use crate::state::compute;

/// A body of up to this size costs little more than its connection, and is not counted.
const SMALL_BODY_BYTES: usize = 16 << 10;
const MEDIUM_BODY_BYTES: usize = 512 << 10;
/// About the most that parsing or tokenising takes for a byte of a body.
const WORK_PER_BYTE: usize = 160;
/// Pools count in these, since a semaphore gives at most 2^32 permits at once.
const UNIT_BYTES: usize = 4096;
const MOST_LANE_THREADS: usize = 16;
/// With so few, reading bodies and starting workers take much of the half that is left to the engine, so lanes rest too.
const FEW_CORES: usize = 4;
const SMALL_GRAMMAR_TIME: Duration = Duration::from_millis(20);
const MEDIUM_GRAMMAR_TIME: Duration = Duration::from_millis(200);
const MEDIUM_GRAMMAR_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Default)]
pub(crate) struct GrammarCost {
    /// The CPU time of the compilation or the mask in hand.
    pub time: Duration,
    pub bytes: usize,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum GrammarLane {
    Small,
    Medium,
    Large,
}

impl GrammarCost {
    pub(crate) fn lane(self) -> GrammarLane {
        match self.time {
            time if time <= SMALL_GRAMMAR_TIME => GrammarLane::Small,
            time if time <= MEDIUM_GRAMMAR_TIME && self.bytes <= MEDIUM_GRAMMAR_BYTES => GrammarLane::Medium,
            _ => GrammarLane::Large,
        }
    }
}

pub(crate) struct PrepareBudget {
    medium: Lane,
    large: Lane,
    /// Any grammar starts as a small one, but a short text does not wait for long ones to prove themselves.
    short_grammar_turns: Arc<Semaphore>,
    long_grammar_turns: Arc<Semaphore>,
    medium_grammars: Pool,
    large_grammars: Pool,
    grammar_bytes: usize,
    /// Grammars that are not small take turns on half of the cores, a slice of time each.
    grammar_cores: Arc<Semaphore>,
    has_few_cores: bool,
}

/// The slices of one compilation or mask. With few cores, one rests afterwards for half as long as they took.
pub(crate) struct GrammarSlices {
    cores: Arc<Semaphore>,
    rests: bool,
    worked: Duration,
}

impl GrammarSlices {
    pub(crate) async fn take_core(&mut self, slice: Duration) -> Result<OwnedSemaphorePermit> {
        let core = self.cores.clone().acquire_owned().await.map_err(ApiError::internal)?;
        self.worked += slice;
        Ok(core)
    }
}

impl Drop for GrammarSlices {
    fn drop(&mut self) {
        if self.rests && !self.worked.is_zero() {
            let (cores, rest) = (self.cores.clone(), self.worked / 2);
            tokio::spawn(async move {
                let _core = cores.acquire().await;
                tokio::time::sleep(rest).await;
            });
        }
    }
}

struct Lane {
    bodies: Pool,
    work: Pool,
    threads: LaneThreads,
}

struct Pool {
    units: u32,
    free: Arc<Semaphore>,
}

/// Goes back to the budget when dropped.
#[derive(Default)]
pub(crate) struct Share {
    _permits: Vec<OwnedSemaphorePermit>,
}

impl PrepareBudget {
    pub(crate) fn new(limits: &Limits) -> Self {
        let sixteenths = |count| Pool::new(limits.prepare_bytes / 16 * count);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // The other half is left to the engine and the streams.
        let half = cores.div_ceil(2);
        let has_few_cores = cores <= FEW_CORES;
        let lane = |bodies, work| Lane {
            bodies: sixteenths(bodies),
            work: sixteenths(work),
            threads: LaneThreads::new(half.min(MOST_LANE_THREADS), has_few_cores),
        };
        Self {
            medium: lane(1, 3),
            large: lane(2, 8),
            short_grammar_turns: Arc::new(Semaphore::new(cores)),
            long_grammar_turns: Arc::new(Semaphore::new(half)),
            medium_grammars: sixteenths(1),
            large_grammars: sixteenths(1),
            grammar_bytes: limits.grammar_bytes,
            grammar_cores: Arc::new(Semaphore::new(half)),
            has_few_cores,
        }
    }

    fn lane(&self, body_bytes: usize) -> Option<&Lane> {
        match body_bytes {
            ..=SMALL_BODY_BYTES => None,
            _ if body_bytes <= MEDIUM_BODY_BYTES => Some(&self.medium),
            _ => Some(&self.large),
        }
    }

    /// Room for a body, if there is some within `patience`.
    pub(crate) async fn for_body(&self, bytes: usize, patience: Duration) -> Result<Share> {
        let Some(lane) = self.lane(bytes) else { return Ok(Share::default()) };
        let permit = tokio::time::timeout(patience, lane.bodies.take(bytes)).await.map_err(|_| {
            let message = "too many large requests are being read (--max-prepare-bytes); try again soon";
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, message)
        })?;
        Ok(Share { _permits: vec![permit?] })
    }

    /// Waits for room to prepare a body, and does so. Once begun, the work keeps its room even if its client leaves.
    pub(crate) async fn work_on<T: Send + 'static>(
        &self,
        body_bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Some(lane) = self.lane(body_bytes) else { return compute(work).await };
        let room = lane.work.take(body_bytes.saturating_mul(WORK_PER_BYTE)).await?;
        let work = move || {
            let result = work();
            if body_bytes > MEDIUM_BODY_BYTES {
                release_freed_memory();
            }
            drop(room);
            result
        };
        lane.threads.run(work).await
    }

    /// Waits for room for the most that a grammar may take in this lane.
    pub(crate) async fn for_grammar(&self, lane: GrammarLane, text_bytes: usize) -> Result<Share> {
        let turns = if text_bytes <= SMALL_BODY_BYTES { &self.short_grammar_turns } else { &self.long_grammar_turns };
        let permit = match lane {
            GrammarLane::Small => turns.clone().acquire_owned().await.map_err(ApiError::internal),
            GrammarLane::Medium => self.medium_grammars.take(MEDIUM_GRAMMAR_BYTES).await,
            GrammarLane::Large => self.large_grammars.take(self.grammar_bytes).await,
        };
        Ok(Share { _permits: vec![permit?] })
    }

    pub(crate) fn grammar_slices(&self) -> GrammarSlices {
        GrammarSlices { cores: self.grammar_cores.clone(), rests: self.has_few_cores, worked: Duration::ZERO }
    }

    /// The most that one request's JSON may take once it is parsed.
    pub(crate) fn most_work_bytes(&self) -> usize {
        self.large.work.units as usize * UNIT_BYTES
    }

    pub(crate) fn used_bytes(&self) -> usize {
        let pools = [&self.medium, &self.large].into_iter().flat_map(|lane| [&lane.bodies, &lane.work]);
        let pools = pools.chain([&self.medium_grammars, &self.large_grammars]);
        pools.map(|pool| (pool.units as usize - pool.free.available_permits()) * UNIT_BYTES).sum()
    }
}

impl Pool {
    fn new(bytes: usize) -> Self {
        let units = bytes.div_ceil(UNIT_BYTES).clamp(1, u32::MAX as usize);
        Self { units: units as u32, free: Arc::new(Semaphore::new(units)) }
    }

    /// A need larger than the pool takes all of it, so that every request has its turn.
    async fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit> {
        let units = bytes.div_ceil(UNIT_BYTES).min(self.units as usize);
        self.free.clone().acquire_many_owned(units as u32).await.map_err(ApiError::internal)
    }
}
