//! The tensor memory of a block on the sm_100 family, and what a warp has under way in it.

use std::ops::Range;

use super::copies::Piece;
use super::races::{Access, Clock, Shadow, Stamp};
use super::warp::Context;
use crate::error::{Result, fail, require};
use crate::ptx::Slot;

const COLUMNS: usize = 512;
/// A column's 128 lanes, in the runs of 16 that instructions address.
pub(crate) type Column = [[f32; 16]; 8];

pub(crate) struct TensorMemory {
    /// The columns from zero up that the block holds.
    held: usize,
    /// Where products add up.
    pub sums: Vec<Column>,
    /// What loads find: NaN from a product's start until somebody has waited for its commit.
    pub visible: Vec<Column>,
    /// The shadow has one word for each run of lanes in each column.
    shadow: Shadow,
}

/// A warp's asynchronous `tcgen05` instructions run as if on a warp of their own, which only fences and commits order
/// with anything else.
pub(crate) struct TensorWork {
    pub clock: Clock,
    /// The results of loads that have not been waited for.
    pub loads: Vec<(Slot, [u64; 32])>,
    /// The issuing lane and the columns of products that have not been committed.
    pub products: Vec<(usize, Range<usize>)>,
    last_product: Option<Stamp>,
    /// Whether a store has not been waited for.
    pub is_storing: bool,
}

impl TensorWork {
    pub(super) fn new(clock: Clock) -> Self {
        Self { clock, loads: Vec::new(), products: Vec::new(), last_product: None, is_storing: false }
    }

    pub(crate) fn note_product(&mut self, pc: usize, lane: usize, columns: Range<usize>) {
        self.products.push((lane, columns));
        self.products.dedup();
        self.last_product = Some(self.clock.stamp(pc, Access::Async));
    }

    /// Only a wait shows a warp that its load or store has ended, and only a commit's barrier that its product has.
    pub(crate) fn has_ended_for(&self, warp: &Clock) -> bool {
        self.loads.is_empty() && !self.is_storing && self.last_product.is_none_or(|product| warp.has_seen(product))
    }
}

impl TensorMemory {
    /// The copy that makes these columns' sums visible.
    pub(crate) fn unveiling(&mut self, columns: Range<usize>) -> Piece {
        let size = columns.len() * size_of::<Column>();
        let (from, to) = (self.sums[columns.clone()].as_ptr().cast(), self.visible[columns].as_mut_ptr().cast());
        Piece { from, to, copied: size, size, shared: 0 }
    }
}

impl Context<'_> {
    /// A block may hold one allocation at a time, which starts at address zero.
    pub(crate) fn allocate_tensor_memory(&mut self, columns: usize) -> Result {
        let is_size = columns.is_power_of_two() && (32..=COLUMNS).contains(&columns);
        require!(is_size, LAUNCH_FAILED, "{columns} columns of tensor memory cannot be allocated");
        let block = self.block();
        require!(block.may_allocate, LAUNCH_FAILED, "the block has given up its right to allocate tensor memory");
        require!(block.tensor_memory.is_none(), NOT_SUPPORTED, "a second allocation of tensor memory is not simulated");
        let sums = vec![[[f32::NAN; 16]; 8]; columns];
        let shadow = Shadow::new(4 * 8 * COLUMNS);
        block.tensor_memory = Some(TensorMemory { held: columns, visible: sums.clone(), sums, shadow });
        Ok(())
    }

    pub(crate) fn free_tensor_memory(&mut self, address: usize, columns: usize) -> Result {
        let held = self.tensor_memory()?.held;
        require!((address, columns) == (0, held), LAUNCH_FAILED, "that is not what the block allocated");
        (0..8).try_for_each(|run| self.touch_tensor_memory(run, 0..held, true))?;
        let is_idle = self.warp.tensor_work.has_ended_for(&self.warp.clock);
        require!(is_idle, LAUNCH_FAILED, "tensor memory is freed while a product may still be writing it");
        // A later commit has shown that these have ended, though nobody waited for theirs.
        self.block().mbarriers.values_mut().for_each(|it| it.in_flight.retain(|piece| piece.shared != 0));
        self.block().tensor_memory = None;
        Ok(())
    }

    pub(crate) fn tensor_memory(&mut self) -> Result<&mut TensorMemory> {
        let Some(memory) = &mut self.block().tensor_memory else {
            fail!(ILLEGAL_ADDRESS, "the block holds no tensor memory")
        };
        Ok(memory)
    }

    /// Checks an access to the `run`th 16 lanes of some columns.
    pub(crate) fn touch_tensor_memory(&mut self, run: usize, columns: Range<usize>, writes: bool) -> Result {
        let held = self.tensor_memory()?.held;
        require!(columns.end <= held, ILLEGAL_ADDRESS, "out of bounds: columns {columns:?} of {held} in tensor memory");
        let clock = self.warp.tensor_work.clock.clone();
        let (offset, size) = (4 * (run * COLUMNS + columns.start), 4 * columns.len());
        let now = clock.stamp(self.pc, Access::Async);
        let shadow = &mut self.tensor_memory()?.shadow;
        let (outcome, this) = match writes {
            true => (shadow.write(offset, size, now, &clock, true), "write to tensor memory"),
            false => (shadow.read(offset, size, now, &clock), "read of tensor memory"),
        };
        outcome.or_else(|race| self.report(race, this, columns.start))
    }

    /// Makes accesses to shared memory on behalf of the warp's asynchronous instructions.
    pub(crate) fn as_tensor_work<T>(&mut self, accesses: impl FnOnce(&mut Self) -> T) -> T {
        std::mem::swap(&mut self.warp.clock, &mut self.warp.tensor_work.clock);
        let result = accesses(self);
        std::mem::swap(&mut self.warp.clock, &mut self.warp.tensor_work.clock);
        result
    }
}
