//! Turns a kernel's addresses into host pointers, checking bounds, alignment, races and launch dependencies.
//!
//! The top byte of a generic address names its space. Local and parameter addresses are always generic.

use std::sync::atomic::Ordering::Relaxed;

use super::barrier::Mbarrier;
use super::races::{Access, Race, Stamp};
use super::warp::Context;
use crate::card::CARD;
use crate::error::{Result, fail, require};

pub(crate) const SHARED_WINDOW: u64 = 1 << 56;
pub(crate) const LOCAL_WINDOW: u64 = 2 << 56;
pub(crate) const PARAM_WINDOW: u64 = 3 << 56;
/// Hopper keeps the first KiB of shared memory for itself.
pub(crate) const SHARED_START: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Space {
    Generic,
    Global,
    Shared,
}

/// Points a shared address at a block of the cluster. Bits 24 to 31 hold its rank plus one, or 0 for the block itself.
pub(crate) fn shared_address(address: u64, rank: u64) -> u64 {
    address & !0xFF00_0000 | (rank + 1) << 24
}

impl Space {
    #[inline(always)]
    fn of(self, address: u64) -> u64 {
        match self {
            Space::Generic => address & 0xFF << 56,
            Space::Global => 0,
            Space::Shared => SHARED_WINDOW,
        }
    }
}

impl Context<'_> {
    #[inline(always)]
    pub(crate) fn load(&mut self, space: Space, address: u64, access: Access, into: &mut [u8]) -> Result {
        aligned(address, into.len())?;
        let from = self.readable(space, address, into.len(), access)?;
        // SAFETY: `readable` has checked the range.
        unsafe { into.as_mut_ptr().copy_from_nonoverlapping(from, into.len()) };
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn store(&mut self, space: Space, address: u64, access: Access, bytes: &[u8]) -> Result {
        aligned(address, bytes.len())?;
        let to = self.writable(space, address, bytes.len(), access, Some(bytes))?;
        // SAFETY: `writable` has checked the range.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn readable(&mut self, space: Space, address: u64, size: usize, access: Access) -> Result<*const u8> {
        match space.of(address) {
            SHARED_WINDOW => Ok(self.read_shared(address, size, access)?.as_ptr()),
            LOCAL_WINDOW => Ok(self.local(address, size)?),
            PARAM_WINDOW => match self.launch.params.get((address - PARAM_WINDOW) as usize..) {
                Some(rest) if rest.len() >= size => Ok(rest.as_ptr()),
                _ => fail!(ILLEGAL_ADDRESS, "out of bounds: a read past the kernel's parameters"),
            },
            _ => self.global(address, size, access, false).map(<*mut u8>::cast_const),
        }
    }

    /// `bytes` are what will be written, if that is known yet.
    #[inline(always)]
    pub(crate) fn writable(
        &mut self,
        space: Space,
        address: u64,
        size: usize,
        access: Access,
        bytes: Option<&[u8]>,
    ) -> Result<*mut u8> {
        match space.of(address) {
            SHARED_WINDOW => Ok(self.write_shared(address, size, access, bytes)?.as_mut_ptr()),
            LOCAL_WINDOW => self.local(address, size),
            _ => self.global(address, size, access, true),
        }
    }

    #[inline(always)]
    pub(crate) fn read_shared(&mut self, address: u64, size: usize, access: Access) -> Result<&[u8]> {
        let (rank, offset) = self.find_shared(address, size)?;
        let now = Stamp::now(&self.warp.clock, self.warp.id, self.pc, access);
        if let Err(race) = self.blocks[rank].shadow.read(offset, size, now, &self.warp.clock) {
            self.report(race, "read", offset)?;
        }
        Ok(&self.blocks[rank].shared[offset..offset + size])
    }

    #[inline(always)]
    pub(crate) fn write_shared(
        &mut self,
        address: u64,
        size: usize,
        access: Access,
        bytes: Option<&[u8]>,
    ) -> Result<&mut [u8]> {
        let (rank, offset) = self.find_shared(address, size)?;
        let now = Stamp::now(&self.warp.clock, self.warp.id, self.pc, access);
        let block = &mut self.blocks[rank];
        let changes = bytes != Some(&block.shared[offset..offset + size]);
        if let Err(race) = block.shadow.write(offset, size, now, &self.warp.clock, changes) {
            self.report(race, "write", offset)?;
        }
        Ok(&mut self.blocks[rank].shared[offset..offset + size])
    }

    /// Calls `action` on the mbarrier at this address, with the warp's clock and number.
    pub(crate) fn with_mbarrier<T>(
        &mut self,
        address: u64,
        action: impl FnOnce(&mut Mbarrier, &mut super::warp::Warp) -> Result<T>,
    ) -> Result<T> {
        let (rank, offset) = self.find_shared(address, 8)?;
        let Some(mbarrier) = self.blocks[rank].mbarriers.get_mut(&offset) else {
            fail!(LAUNCH_FAILED, "no mbarrier has been initialised at offset {offset} of the block of rank {rank}")
        };
        action(mbarrier, self.warp)
    }

    /// The block's rank, and the offset in its shared memory.
    #[inline(always)]
    pub(crate) fn find_shared(&self, address: u64, size: usize) -> Result<(usize, usize)> {
        let rank = usize::from((address >> 24) as u8).checked_sub(1).unwrap_or(self.warp.rank);
        let offset = (address as usize & 0xFF_FFFF).wrapping_sub(SHARED_START);
        match self.blocks.get(rank) {
            Some(block)
                if block.live_warps > 0 && offset < block.shared.len() && size <= block.shared.len() - offset =>
            {
                Ok((rank, offset))
            }
            _ => self.bad_shared(address, rank, offset as isize, size),
        }
    }

    #[cold]
    fn bad_shared(&self, address: u64, rank: usize, offset: isize, size: usize) -> Result<(usize, usize)> {
        let Some(block) = self.blocks.get(rank) else {
            fail!(ILLEGAL_ADDRESS, "out of bounds: {:#x} is not a shared address", address as u32)
        };
        require!(
            block.live_warps > 0,
            ILLEGAL_ADDRESS,
            "the shared memory of block {:?}, which has exited",
            block.index
        );
        let length = block.shared.len();
        fail!(ILLEGAL_ADDRESS, "out of bounds: {size} bytes at offset {offset} of {length} bytes of shared memory")
    }

    #[cold]
    fn report(&self, race: Race, this: &str, offset: usize) -> Result {
        let (earlier, other, missing) = match race {
            Race::WithRead(stamp) => (stamp, "read", "barrier"),
            Race::WithWrite(stamp) => (stamp, "write", "barrier"),
            Race::NoProxyFence(stamp) => (stamp, "write", "fence.proxy.async"),
        };
        let warp = u32::from(earlier.warp) % self.launch.threads().div_ceil(32);
        let instruction = &self.launch.kernel.program.instructions[earlier.pc as usize];
        require!(
            !CARD.finds_races,
            LAUNCH_FAILED,
            "race at offset {offset} of shared memory: no {missing} orders this {this} \
             after the {other} by warp {warp}, {instruction}"
        );
        Ok(())
    }

    #[inline(always)]
    fn local(&mut self, address: u64, size: usize) -> Result<*mut u8> {
        let (offset, length) = ((address - LOCAL_WINDOW) as usize, self.launch.kernel.program.local_bytes);
        require!(offset + size <= length, ILLEGAL_ADDRESS, "out of bounds: offset {offset} of {length} local bytes");
        Ok(self.warp.local[self.lane * length + offset..].as_mut_ptr())
    }

    #[inline(always)]
    fn global(&mut self, address: u64, size: usize, access: Access, is_write: bool) -> Result<*mut u8> {
        let launch = self.launch;
        let allocation = match self.recent_allocation {
            Some(recent) if recent.holds(address, size) => recent,
            _ => *self.recent_allocation.insert(launch.heap.find(address, size)?),
        };
        let writers = &allocation.writers[(address - allocation.start) as usize / 4..][..size.div_ceil(4)];
        if let Some(oldest) = launch.overlaps_from {
            let has_waited = self.warp.clock.predecessor_is_done;
            let is_fresh = || (oldest..launch.number).contains(&writers[0].load(Relaxed));
            if (!has_waited && is_write) || ((!has_waited || access == Access::ReadOnly) && is_fresh()) {
                too_early(is_write, has_waited)?;
            }
        }
        if is_write {
            writers.iter().for_each(|writer| writer.store(launch.number, Relaxed));
            launch.wrote_global.set(true);
        }
        Ok(address as *mut u8)
    }
}

#[cold]
fn too_early(is_write: bool, has_waited: bool) -> Result {
    let problem = match (is_write, has_waited) {
        (true, _) => "a global write before griddepcontrol.wait",
        (false, false) => "a read, before griddepcontrol.wait, of what an overlapping kernel wrote",
        (false, true) => "an ld.global.nc (__ldg, or const __restrict__) of what an overlapping kernel wrote",
    };
    require!(!CARD.finds_races, LAUNCH_FAILED, "race in a dependent launch: {problem}");
    Ok(())
}

/// `alignment` is a power of two.
#[inline(always)]
pub(crate) fn aligned(address: u64, alignment: usize) -> Result {
    let excess = address as usize & (alignment - 1);
    require!(excess == 0, MISALIGNED_ADDRESS, "misaligned: the address is {excess} past a multiple of {alignment}");
    Ok(())
}
