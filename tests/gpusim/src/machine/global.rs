//! Accesses to global memory.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use super::races::{Access, Race, Shadow};
use super::warp::Context;
use crate::card::CARD;
use crate::error::{Result, require};

const PAGE: usize = 512;

/// The accesses of one launch, by page.
pub(super) type GlobalShadow = BTreeMap<usize, Shadow>;

pub(super) enum Effect<'a> {
    Read,
    /// The bytes, if they are known yet.
    Write(Option<&'a [u8]>),
}

impl Context<'_> {
    #[inline(always)]
    pub(super) fn global(&mut self, address: u64, size: usize, access: Access, effect: Effect) -> Result<*mut u8> {
        let launch = self.launch;
        let is_write = matches!(effect, Effect::Write(_));
        let allocation = match self.recent_allocation {
            Some(recent) if recent.holds(address, size) => recent,
            _ => *self.recent_allocation.insert(launch.heap.find(address, size)?),
        };
        let offset = (address - allocation.start) as usize;
        let writers = &allocation.writers[offset / 4..][..size.div_ceil(4)];
        let last_writer = writers[0].load(Relaxed);
        if let Some(oldest) = launch.overlaps_from {
            let has_waited = self.warp.clock.predecessor_is_done;
            let is_fresh = (oldest..launch.number).contains(&last_writer);
            if (!has_waited && is_write) || (is_fresh && (!has_waited || access == Access::ReadOnly)) {
                too_early(is_write, has_waited)?;
            }
        }
        self.warp.clock.has_read_a_flag |= access == Access::Atomic && !is_write;
        // Following only what kernels have written leaves out the weights, which are most of the reads.
        if CARD.finds_races
            && (is_write || last_writer != 0)
            && let Err(race) = self.follow_global(address as usize, size, access, effect)
        {
            self.report(race, if is_write { "write to an allocation" } else { "read of an allocation" }, offset)?;
        }
        if is_write {
            writers.iter().for_each(|writer| writer.store(launch.number, Relaxed));
            launch.wrote_global.set(true);
        }
        Ok(address as *mut u8)
    }

    /// Of a copy that crosses pages, only the first page is followed.
    fn follow_global(
        &self,
        address: usize,
        size: usize,
        access: Access,
        effect: Effect,
    ) -> std::result::Result<(), Race> {
        let offset = address % PAGE;
        let clock = &self.warp.clock;
        let now = clock.stamp(self.pc, if access == Access::Atomic { access } else { Access::Plain });
        let mut pages = self.launch.shadow.borrow_mut();
        let page = pages.entry(address / PAGE).or_insert_with(|| Shadow::new(PAGE));
        let Effect::Write(bytes) = effect else { return page.read(offset, size.min(PAGE - offset), now, clock) };
        // SAFETY: the caller has checked the range.
        let changes = bytes != Some(unsafe { std::slice::from_raw_parts(address as *const u8, size) });
        page.write(offset, size.min(PAGE - offset), now, clock, changes)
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
