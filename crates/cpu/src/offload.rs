//! The CPU's host pool. It is ordinary memory, as its KV cache is, and a page there has its layers end to end.

use std::path::Path;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::{Arc, PoisonError};

use memmap2::{MmapMut, MmapRaw};
use octavo_distributed::{Offloading, PageMover, PoolShare};
use octavo_ops::{HostLayout, Program};
use octavo_protocol::{DeviceError, Direction, Executor, HostRegion, PageCopy};

use crate::executor::{CpuSettings, gibibytes};
use crate::kv_cache::{LayerPages, page_bytes};
use crate::memory;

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
    /// Never borrowed whole, since NIXL reads and writes some pages while others are copied.
    memory: Arc<MmapRaw>,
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
        let page_bytes = page_bytes(first, settings.float32);
        let layout = HostLayout::new(programs, page_bytes, settings.offload_bytes).map_err(DeviceError)?;
        let pools = (0..layout.pools).map(|_| MmapMut::map_anon(layout.pool_bytes()).map(|it| Arc::new(it.into())));
        let pools = pools.collect::<Result<Vec<Arc<MmapRaw>>, _>>().map_err(|error| {
            DeviceError(format!("a host pool cannot be reserved ({error}); lower --kv-offloading-size"))
        })?;
        let of_rank = |(index, program): (usize, &&Program)| {
            let (pool, place) = layout.pool_of(index);
            let rank = program.rank.index;
            let dp_rank = program.mesh.dp_rank(rank).index;
            let share = PoolShare { rank, dp_rank, host_pages: layout.pages, turn: place.index, sharers: place.count };
            Some(Self { memory: pools[pool].clone(), page_bytes, share })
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
    let region = HostRegion {
        dp_rank: pool.share.dp_rank,
        address: pool.memory.as_mut_ptr() as usize,
        page_bytes: pool.page_bytes,
        owner: pool.memory.clone(),
    };
    Ok(Box::new(Offloading::new(executor, pool.share, region, [mover(), mover()])?))
}

struct Mover {
    layers: Vec<LayerPages>,
    pool: HostPool,
}

impl PageMover for Mover {
    fn copy(&mut self, direction: Direction, copies: &[PageCopy]) -> Result<(), DeviceError> {
        let HostPool { memory, page_bytes: host_page_bytes, .. } = &self.pool;
        for &PageCopy { page, host_page } in copies {
            let mut offset = host_page as usize * host_page_bytes;
            for LayerPages { page_bytes, bytes } in &self.layers {
                assert!(offset + page_bytes <= memory.len(), "a copy stays inside the host pool");
                let on_host = slice_from_raw_parts_mut(memory.as_mut_ptr().wrapping_add(offset), *page_bytes);
                let in_cache = page as usize * page_bytes..(page as usize + 1) * page_bytes;
                match direction {
                    Direction::Load => {
                        let mut cache = bytes.write().unwrap_or_else(PoisonError::into_inner);
                        // SAFETY: the bytes are mapped, and nothing writes a page while a transfer reads it.
                        cache[in_cache].copy_from_slice(unsafe { &*on_host });
                    }
                    Direction::Store => {
                        let cache = bytes.read().unwrap_or_else(PoisonError::into_inner);
                        // SAFETY: the bytes are mapped, and nothing else uses a page while a transfer writes it.
                        unsafe { &mut *on_host }.copy_from_slice(&cache[in_cache]);
                    }
                }
                offset += page_bytes;
            }
        }
        Ok(())
    }
}
