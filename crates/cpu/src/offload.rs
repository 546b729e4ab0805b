//! The CPU's host pool. It is ordinary memory, as its KV cache is, and a page there has its layers end to end.

use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

use octavo_distributed::{Offloading, PageMover, PoolShare};
use octavo_ops::{HostLayout, Program};
use octavo_protocol::{DeviceError, Direction, Executor, PageCopy};

use crate::executor::{CpuSettings, failure, gibibytes};
use crate::kv_cache::{CacheShape, LayerPages};
use crate::memory::{self, Mapped};

/// Fails unless this process may take `bytes` more, on whichever device it runs.
pub fn ensure_room_for_host_pools(bytes: usize) -> Result<(), DeviceError> {
    match memory::available(Path::new("/")).filter(|&available| bytes > available) {
        None => Ok(()),
        Some(available) => Err(DeviceError(format!(
            "--kv-offloading-size needs {} on this node, and {} of memory is free; lower it",
            gibibytes(bytes),
            gibibytes(available)
        ))),
    }
}

#[derive(Clone)]
pub(crate) struct HostPool {
    bytes: Arc<RwLock<Mapped<u8>>>,
    page_bytes: usize,
    share: PoolShare,
}

impl HostPool {
    /// Each rank's pool, if offloading is on, and the bytes of them all.
    pub(crate) fn for_each_rank(
        programs: &[&Program],
        settings: &CpuSettings,
    ) -> Result<(Vec<Option<Self>>, usize), DeviceError> {
        let Some(first) = programs.first().filter(|_| settings.offload_bytes > 0) else {
            return Ok((vec![None; programs.len()], 0));
        };
        let shapes = first.all_ops().filter_map(CacheShape::of);
        let page_bytes = shapes.map(|(_, shape)| shape.page_bytes(settings.float32)).sum();
        let layout = HostLayout::new(programs, page_bytes, settings.offload_bytes).map_err(DeviceError)?;
        let pools = (0..layout.pools).map(|_| Mapped::zeroed(layout.pool_bytes()).map(|it| Arc::new(RwLock::new(it))));
        let pools = pools.collect::<Result<Vec<_>, _>>().map_err(failure)?;
        let of_rank = |(index, program): (usize, &&Program)| {
            let (pool, place) = layout.pool_of(index);
            let rank = program.rank.index;
            let dp_rank = program.mesh.dp_rank(rank).index;
            let share = PoolShare { rank, dp_rank, host_pages: layout.pages, turn: place.index, sharers: place.count };
            Some(Self { bytes: pools[pool].clone(), page_bytes, share })
        };
        Ok((programs.iter().enumerate().map(of_rank).collect(), layout.pools * layout.pool_bytes()))
    }
}

/// Lets a rank whose KV cache is `layers` use its pool, if it has one.
pub(crate) fn attach(
    executor: impl Executor + 'static,
    layers: Vec<LayerPages>,
    pool: Option<HostPool>,
) -> Result<Box<dyn Executor>, DeviceError> {
    let Some(pool) = pool else { return Ok(Box::new(executor)) };
    let mover = || Mover { layers: layers.clone(), pool: pool.clone() };
    Ok(Box::new(Offloading::new(executor, pool.share, [mover(), mover()])?))
}

struct Mover {
    layers: Vec<LayerPages>,
    pool: HostPool,
}

impl PageMover for Mover {
    fn copy(&mut self, direction: Direction, copies: &[PageCopy]) -> Result<(), DeviceError> {
        // Bytes pass through here, so that nobody who holds one lock waits for another.
        let mut piece = Vec::new();
        for &PageCopy { page, host_page } in copies {
            let mut host_start = host_page as usize * self.pool.page_bytes;
            for LayerPages { page_bytes, bytes } in &self.layers {
                let cache = (bytes, page as usize * page_bytes);
                let host = (&self.pool.bytes, host_start);
                let ((from, from_start), (to, to_start)) = match direction {
                    Direction::Load => (host, cache),
                    Direction::Store => (cache, host),
                };
                from.read().unwrap_or_else(PoisonError::into_inner)[from_start..][..*page_bytes].clone_into(&mut piece);
                to.write().unwrap_or_else(PoisonError::into_inner)[to_start..][..*page_bytes].copy_from_slice(&piece);
                host_start += page_bytes;
            }
        }
        Ok(())
    }
}
