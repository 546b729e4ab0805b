//! Turns a kernel's addresses into host pointers, in whichever space they lie.
//!
//! The top byte of a generic address names its space. Local and parameter addresses are always generic.

use super::global::Effect;
use super::races::{Access, Race};
use super::warp::Context;
use crate::card::CARD;
use crate::error::{Result, fail, require};

pub(crate) const SHARED_WINDOW: u64 = 1 << 56;
pub(crate) const LOCAL_WINDOW: u64 = 2 << 56;
pub(crate) const PARAM_WINDOW: u64 = 3 << 56;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Space {
    Generic,
    Global,
    Shared,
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
            _ => self.global(address, size, access, Effect::Read).map(<*mut u8>::cast_const),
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
            _ => self.global(address, size, access, Effect::Write(bytes)),
        }
    }

    #[cold]
    pub(super) fn report(&self, race: Race, this: &str, offset: usize) -> Result {
        let (earlier, other, missing) = match race {
            Race::WithRead(stamp) => (stamp, "read", "barrier"),
            Race::WithWrite(stamp) => (stamp, "write", "barrier"),
            Race::NoProxyFence(stamp) => (stamp, "write", "fence.proxy.async"),
        };
        let warps = self.launch.threads().div_ceil(32);
        let (warp, rank) = (u32::from(earlier.warp) % warps, u32::from(earlier.warp) / warps);
        // The clocks of `tcgen05` instructions are numbered after all the warps.
        let rank = rank % self.blocks.len() as u32;
        let block = self.launch.block_index(earlier.cluster, rank);
        let instruction = &self.launch.kernel.program.instructions[earlier.pc as usize];
        require!(
            !CARD.finds_races,
            LAUNCH_FAILED,
            "race: no {missing} orders this {this}, at offset {offset}, after the {other} \
             by block {block:?}, warp {warp}, {instruction}"
        );
        Ok(())
    }

    #[inline(always)]
    fn local(&mut self, address: u64, size: usize) -> Result<*mut u8> {
        let offset = (address - LOCAL_WINDOW) as usize;
        let length = self.launch.kernel.program.local_bytes;
        require!(offset + size <= length, ILLEGAL_ADDRESS, "out of bounds: offset {offset} of {length} local bytes");
        Ok(self.warp.local[self.lane * length + offset..].as_mut_ptr())
    }
}

/// `alignment` is a power of two.
#[inline(always)]
pub(crate) fn aligned(address: u64, alignment: usize) -> Result {
    let excess = address as usize & (alignment - 1);
    require!(excess == 0, MISALIGNED_ADDRESS, "misaligned: the address is {excess} past a multiple of {alignment}");
    Ok(())
}
