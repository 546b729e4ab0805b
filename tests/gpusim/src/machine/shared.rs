//! Accesses to the shared memory of a cluster's blocks.

use super::barrier::Mbarrier;
use super::memory::aligned;
use super::races::Access;
use super::warp::{Context, Warp};
use crate::error::{Result, fail, require};

/// Hopper keeps the first KiB of shared memory for itself.
pub(crate) const SHARED_START: usize = 1024;

/// What an mbarrier's bytes hold. Its state lies elsewhere, so this only shows whether they have been overwritten.
const MBARRIER_BYTES: &[u8; 8] = b"mbarrier";

/// Points a shared address at a block of the cluster. Bits 24 to 31 hold its rank plus one, or 0 for the block itself.
pub(crate) fn shared_address(address: u64, rank: u64) -> u64 {
    address & !0xFF00_0000 | (rank + 1) << 24
}

impl Context<'_> {
    #[inline(always)]
    pub(crate) fn read_shared(&mut self, address: u64, size: usize, access: Access) -> Result<&[u8]> {
        let (rank, offset) = self.find_shared(address, size)?;
        let now = self.warp.clock.stamp(self.pc, access);
        if let Err(race) = self.blocks[rank].shadow.read(offset, size, now, &self.warp.clock) {
            self.report(race, "read of shared memory", offset)?;
        }
        Ok(&self.blocks[rank].shared[offset..offset + size])
    }

    /// `bytes` are what will be written, if that is known yet.
    #[inline(always)]
    pub(crate) fn write_shared(
        &mut self,
        address: u64,
        size: usize,
        access: Access,
        bytes: Option<&[u8]>,
    ) -> Result<&mut [u8]> {
        let (rank, offset) = self.find_shared(address, size)?;
        let now = self.warp.clock.stamp(self.pc, access);
        let block = &mut self.blocks[rank];
        let changes = bytes != Some(&block.shared[offset..offset + size]);
        if let Err(race) = block.shadow.write(offset, size, now, &self.warp.clock, changes) {
            self.report(race, "write to shared memory", offset)?;
        }
        Ok(&mut self.blocks[rank].shared[offset..offset + size])
    }

    pub(crate) fn init_mbarrier(&mut self, address: u64, count: u32) -> Result {
        require!(count > 0, LAUNCH_FAILED, "an mbarrier must count at least one arrival");
        aligned(address, 8)?;
        self.write_shared(address, 8, Access::Plain, None)?.copy_from_slice(MBARRIER_BYTES);
        let (rank, offset) = self.find_shared(address, 8)?;
        self.blocks[rank].mbarriers.insert(offset, Mbarrier::new(count));
        Ok(())
    }

    pub(crate) fn invalidate_mbarrier(&mut self, address: u64) -> Result {
        self.with_mbarrier(address, |_, _| Ok(()))?;
        let (rank, offset) = self.find_shared(address, 8)?;
        self.blocks[rank].mbarriers.remove(&offset);
        Ok(())
    }

    pub(crate) fn with_mbarrier<T>(
        &mut self,
        address: u64,
        action: impl FnOnce(&mut Mbarrier, &mut Warp) -> Result<T>,
    ) -> Result<T> {
        let is_intact = self.read_shared(address, 8, Access::Plain)? == MBARRIER_BYTES;
        let (rank, offset) = self.find_shared(address, 8)?;
        let Some(mbarrier) = self.blocks[rank].mbarriers.get_mut(&offset) else {
            fail!(LAUNCH_FAILED, "no mbarrier has been initialised at offset {offset} of the block of rank {rank}")
        };
        require!(is_intact, LAUNCH_FAILED, "the mbarrier at offset {offset} has been overwritten");
        if rank != self.warp.rank {
            mbarrier.settle()?;
            mbarrier.phases_to_see = mbarrier.phase + 1;
        }
        action(mbarrier, self.warp)
    }

    /// The block's rank, and the offset in its shared memory.
    #[inline(always)]
    fn find_shared(&self, address: u64, size: usize) -> Result<(usize, usize)> {
        let rank = usize::from((address >> 24) as u8).checked_sub(1).unwrap_or(self.warp.rank);
        if rank != self.warp.rank {
            self.check_neighbour(rank)?;
        }
        let offset = (address & 0xFF_FFFF) as isize - SHARED_START as isize;
        let length = self.blocks[rank].shared.len();
        let is_inside = offset >= 0 && offset as usize + size <= length;
        require!(
            is_inside,
            ILLEGAL_ADDRESS,
            "out of bounds: {size} bytes at offset {offset} of {length} bytes of shared memory"
        );
        Ok((rank, offset as usize))
    }

    fn check_neighbour(&self, rank: usize) -> Result {
        let Some(block) = self.blocks.get(rank) else {
            fail!(ILLEGAL_ADDRESS, "out of bounds: the shared address names no block of the cluster")
        };
        let index = block.index;
        let warps = self.launch.threads().div_ceil(32) as usize;
        require!(block.live_warps > 0, ILLEGAL_ADDRESS, "block {index:?} has exited, and its shared memory is gone");
        let has_started = (rank * warps..(rank + 1) * warps).any(|warp| self.warp.clock.has_heard_from(warp));
        require!(has_started, ILLEGAL_ADDRESS, "no cluster barrier has shown that block {index:?} has started");
        Ok(())
    }
}
