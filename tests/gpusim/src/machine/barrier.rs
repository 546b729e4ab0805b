//! The state of block and cluster barriers, and of mbarriers.

use std::fmt;

use super::copies::Piece;
use super::races::Clock;
use crate::error::{Result, require};

#[derive(Default)]
pub(crate) struct Barrier {
    pub generation: u32,
    pub arrived_warps: u32,
    pub arrivals: Clock,
    pub released: Clock,
    /// For `bar.red`: the threads that voted no and yes, in this generation and in the last.
    pub votes: [u32; 2],
    pub outcome: [u32; 2],
}

impl Barrier {
    pub(crate) fn open_if_full(&mut self, expected_warps: u32) {
        if self.arrived_warps >= expected_warps {
            self.generation += 1;
            self.arrived_warps = 0;
            self.released.acquire(&self.arrivals);
            self.outcome = std::mem::take(&mut self.votes);
        }
    }
}

#[derive(Default)]
pub(crate) struct Mbarrier {
    pub phase: u64,
    /// How many phases its block has seen end, and how many it must, since other blocks sent something to them.
    pub phases_seen: u64,
    pub phases_to_see: u64,
    count: u32,
    pending: u32,
    pub expected_bytes: u64,
    pub issued_bytes: u64,
    /// Copies that land only when somebody waits for this phase.
    pub in_flight: Vec<Piece>,
    pub arrivals: Clock,
    pub released: Clock,
}

impl Mbarrier {
    pub(crate) fn new(count: u32) -> Self {
        Self { count, pending: count, ..Self::default() }
    }

    /// Returns the phase that the arrival belongs to.
    pub(crate) fn arrive(&mut self, count: u32) -> Result<u64> {
        require!(count <= self.pending, LAUNCH_FAILED, "too many arrivals at an mbarrier that {self}");
        self.pending -= count;
        let phase = self.phase;
        if self.in_flight.is_empty() {
            self.settle()?;
        }
        Ok(phase)
    }

    /// Ends the phase if all of its arrivals and bytes are there.
    pub(crate) fn settle(&mut self) -> Result {
        if self.pending > 0 || self.issued_bytes < self.expected_bytes {
            return Ok(());
        }
        require!(self.issued_bytes == self.expected_bytes, LAUNCH_FAILED, "wrong byte count: the mbarrier {self}");
        self.in_flight.drain(..).for_each(Piece::land);
        self.released.acquire(&self.arrivals);
        self.phase += 1;
        (self.pending, self.expected_bytes, self.issued_bytes) = (self.count, 0, 0);
        Ok(())
    }
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { phase, count, pending, expected_bytes, issued_bytes, .. } = self;
        write!(f, "is in phase {phase}, lacks {pending} of {count} arrivals, ")?;
        write!(f, "expects {expected_bytes} bytes and was sent {issued_bytes}")
    }
}
