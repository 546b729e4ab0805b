//! The GPU's host pool: pinned memory in which a page has its layers end to end, and a stream for each direction.
//!
//! Events order the streams, and the host waits for them, so no stream ever waits for another. A page is stored only
//! after the event of the step that wrote it, and a step gets a loaded page only after the event of its load.

use std::sync::Arc;
use std::time::Instant;

use octavo_distributed::{Offloading, PageMover, PoolShare};
use octavo_ops::{HostLayout, Program};
use octavo_protocol::{DeviceError, Direction, Executor, HostRegion, PageCopy};

use super::footprint::gibibytes;
use super::{GpuExecutor, GpuSettings, RankPlan};
use crate::driver::{Gpu, HostMemory, Stream, Strided};
use crate::error::{Error, Result};
use crate::lower::LayerRun;

#[derive(Clone)]
pub(crate) struct HostPool {
    memory: Arc<HostMemory>,
    page_bytes: usize,
    share: PoolShare,
}

impl HostPool {
    /// Pins each rank's pool, if offloading is on. `gpu` and `plan` are those of any rank.
    pub(crate) fn for_each_rank(
        programs: &[Program],
        gpu: &Gpu,
        plan: &RankPlan,
        settings: &GpuSettings,
    ) -> Result<Vec<Option<Self>>> {
        if settings.offload_bytes == 0 {
            return Ok(vec![None; programs.len()]);
        }
        let started = Instant::now();
        let page_bytes = plan.footprint.page_bytes;
        let layout = HostLayout::new(&Vec::from_iter(programs), page_bytes, settings.offload_bytes);
        let layout = layout.map_err(Error::Setup)?;
        let size = gibibytes(layout.pools * layout.pool_bytes());
        gpu.bind()?;
        let pools = (0..layout.pools).map(|_| HostMemory::pin(layout.pool_bytes()).map(Arc::new));
        let pools = pools.collect::<Result<Vec<_>>>().map_err(|error| {
            Error::Setup(format!("a host pool of {size} cannot be pinned ({error}); lower --kv-offloading-size"))
        })?;
        tracing::info!("{size} of host memory pinned for KV in {:.1?}", started.elapsed());
        let of_rank = |(index, program): (usize, &Program)| {
            let (pool, place) = layout.pool_of(index);
            let rank = program.rank.index;
            let dp_rank = program.mesh.dp_rank(rank).index;
            let share = PoolShare { rank, dp_rank, host_pages: layout.pages, turn: place.index, sharers: place.count };
            Some(Self { memory: pools[pool].clone(), page_bytes, share })
        };
        Ok(programs.iter().enumerate().map(of_rank).collect())
    }

    /// Lets a rank use its pool, if it has one. The executor is kept in whatever `wrap` makes of it.
    pub(crate) fn attach<E: Executor + 'static>(
        pool: Option<Self>,
        executor: GpuExecutor,
        wrap: impl FnOnce(GpuExecutor) -> E,
    ) -> Result<Box<dyn Executor>> {
        let Some(pool) = pool else { return Ok(Box::new(wrap(executor))) };
        let (gpu, runs, pages) = (executor.gpu.clone(), executor.runner.model.layer_runs(), executor.capacity.pages);
        let executor = wrap(executor);
        let first_page = copies_of_first_page(&runs, pages, gpu.max_pitch()?);
        let page_bytes: usize = first_page.iter().map(|it| it.pieces * it.piece_bytes).sum();
        assert_eq!(page_bytes, pool.page_bytes, "all ranks' pages are of one size");
        let mover = |stream| Mover { gpu: gpu.clone(), stream, first_page: first_page.clone(), pool: pool.clone() };
        let address = pool.memory.address();
        let region = HostRegion { dp_rank: pool.share.dp_rank, address, page_bytes, owner: pool.memory.clone() };
        let offloading = Offloading::new(executor, pool.share, region, [Stream::new()?, Stream::new()?].map(mover));
        Ok(Box::new(offloading.map_err(|error| Error::Setup(error.0))?))
    }
}

/// One copy for each run of layers. Where they lie further apart than a copy can stride, each layer has its own.
fn copies_of_first_page(runs: &[LayerRun], pages: usize, max_pitch: usize) -> Vec<Strided> {
    let mut copies = Vec::new();
    let mut host_offset = 0;
    for &LayerRun { start, layers, page_bytes } in runs {
        let layer_bytes = pages * page_bytes;
        let (pieces, pitch) = if layer_bytes <= max_pitch { (layers, layer_bytes) } else { (1, page_bytes) };
        for layer in (0..layers).step_by(pieces) {
            let device = start.add_bytes(layer * layer_bytes);
            copies.push(Strided { device, pitch, host_offset, piece_bytes: page_bytes, pieces });
            host_offset += pieces * page_bytes;
        }
    }
    copies
}

struct Mover {
    gpu: Arc<Gpu>,
    stream: Stream,
    /// What moves page 0 to host page 0.
    first_page: Vec<Strided>,
    pool: HostPool,
}

impl Mover {
    fn run(&self, direction: Direction, copies: &[PageCopy]) -> Result<()> {
        self.gpu.bind()?;
        for &PageCopy { page, host_page } in copies {
            for first in &self.first_page {
                let device = first.device.add_bytes(page as usize * first.piece_bytes);
                let host_offset = first.host_offset + host_page as usize * self.pool.page_bytes;
                let pieces = Strided { device, host_offset, ..*first };
                match direction {
                    Direction::Load => self.pool.memory.start_upload(&self.stream, pieces)?,
                    Direction::Store => self.pool.memory.start_download(&self.stream, pieces)?,
                }
            }
        }
        self.stream.finish()
    }
}

impl PageMover for Mover {
    /// The driver's errors last, so none is reported as a mere failed transfer.
    fn copy(&mut self, direction: Direction, copies: &[PageCopy]) -> Result<(), DeviceError> {
        let (rank, gpu) = (self.pool.share.rank, self.gpu.ordinal);
        self.run(direction, copies)
            .map_err(|error| DeviceError(format!("rank {rank} on GPU {gpu}, moving KV: {error}")))
    }
}
