//! One warp: its registers, and the paths that its lanes take through the code.
//!
//! The path that is furthest behind runs first, which brings lanes together again after most branches.
//! An instruction that needs other lanes waits for them.

use std::ops::{Index, IndexMut};

use super::barrier::Barrier;
use super::cluster::Block;
use super::copies::CopyGroups;
use super::grid::Launch;
use super::races::Clock;
use super::tensor_memory::TensorWork;
use crate::error::Result;
use crate::heap::{Allocation, POISON, poison};
use crate::isa::{Members, PendingProducts};
use crate::ptx::Slot;

/// One register in all 32 lanes. Readers ignore the bits above their type's width.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub(crate) struct Row(pub [u64; 32]);

pub(crate) const POISON_ROW: Row = Row([POISON as u64 * 0x1_0000_0001; 32]);

impl Row {
    /// A predicate as one bit a lane.
    pub(crate) fn ballot(&self) -> u32 {
        self.0.iter().enumerate().fold(0, |mask, (lane, &value)| mask | (value as u32 & 1) << lane)
    }
}

pub(crate) fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize;
        mask &= mask.wrapping_sub(1);
        (lane < 32).then_some(lane)
    })
}

/// What the lanes that ran an instruction do next.
pub(crate) enum Flow {
    Next,
    Jump(usize),
    /// The instruction has put each lane on a path of its own.
    Scattered,
    Exit,
    /// Try the same instruction again after others have run.
    Wait,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Turn {
    Stuck,
    Advanced,
    Spinning,
}

#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub pc: usize,
    pub mask: u32,
    is_waiting: bool,
}

pub(crate) struct Warp {
    /// The rank in the cluster of the warp's block.
    pub rank: usize,
    pub first_thread: u32,
    pub live: u32,
    /// In order of `pc`.
    pub paths: Vec<Path>,
    pub registers: Vec<Row>,
    pub local: Vec<u8>,
    pub clock: Clock,
    /// The generation of the block barrier at which it is waiting.
    pub barrier_ticket: Option<u32>,
    pub cluster_ticket: u32,
    pub copies: CopyGroups,
    pub bulk_stores: CopyGroups,
    pub products: PendingProducts,
    pub tensor_work: TensorWork,
    /// Whether it has looked at a flag since its last loop turn.
    pub has_polled: bool,
    /// What stopped any of its paths in its last turn.
    pub awaits_predecessor: bool,
    pub awaits_mbarrier: bool,
    pub nanoseconds: u64,
}

impl Warp {
    pub(super) fn new(launch: &Launch, [clock, tensor_clock]: [Clock; 2], rank: usize, first_thread: u32) -> Self {
        let program = &launch.kernel.program;
        let live = u32::MAX >> (first_thread + 32).saturating_sub(launch.threads());
        let mut local = vec![0; 32 * program.local_bytes];
        poison(&mut local);
        Self {
            rank,
            first_thread,
            live,
            paths: vec![Path { pc: 0, mask: live, is_waiting: false }],
            registers: vec![POISON_ROW; program.registers as usize],
            local,
            clock,
            barrier_ticket: None,
            cluster_ticket: 0,
            copies: CopyGroups::default(),
            bulk_stores: CopyGroups::default(),
            products: PendingProducts::default(),
            tensor_work: TensorWork::new(tensor_clock),
            has_polled: false,
            awaits_predecessor: false,
            awaits_mbarrier: false,
            nanoseconds: u64::from(launch.number) << 20,
        }
    }

    pub(super) fn in_block(&self) -> u32 {
        self.first_thread / 32
    }

    #[inline(always)]
    pub(super) fn register(&mut self, slot: Slot) -> &mut Row {
        let Slot::Register(row) = slot else { unreachable!("the compiler never writes to a constant") };
        &mut self.registers[row as usize]
    }

    pub(crate) fn add_path(&mut self, pc: usize, mask: u32, is_waiting: bool) {
        match self.paths.binary_search_by_key(&pc, |path| path.pc) {
            _ if mask == 0 => {}
            Ok(same) => self.paths[same] = Path { pc, mask: mask | self.paths[same].mask, is_waiting: false },
            Err(position) => self.paths.insert(position, Path { pc, mask, is_waiting }),
        }
    }
}

/// Everything that an instruction can reach. Indexing by a slot gives its 32 values.
pub(crate) struct Context<'a> {
    pub launch: &'a Launch<'a>,
    pub warp: &'a mut Warp,
    pub blocks: &'a mut [Block],
    pub cluster_barrier: &'a mut Barrier,
    pub pc: usize,
    /// The lanes that run this instruction.
    pub mask: u32,
    /// The lane whose access is being made.
    pub lane: usize,
    pub(super) recent_allocation: Option<&'a Allocation>,
}

impl Index<Slot> for Context<'_> {
    type Output = [u64; 32];

    #[inline(always)]
    fn index(&self, slot: Slot) -> &[u64; 32] {
        &self.row(slot).0
    }
}

impl IndexMut<Slot> for Context<'_> {
    #[inline(always)]
    fn index_mut(&mut self, slot: Slot) -> &mut [u64; 32] {
        &mut self.warp.register(slot).0
    }
}

impl<'a> Context<'a> {
    pub(super) fn new(
        launch: &'a Launch,
        warp: &'a mut Warp,
        blocks: &'a mut [Block],
        barrier: &'a mut Barrier,
    ) -> Self {
        Self { launch, warp, blocks, cluster_barrier: barrier, pc: 0, mask: 0, lane: 0, recent_allocation: None }
    }

    #[inline(always)]
    pub(crate) fn row(&self, slot: Slot) -> &Row {
        match slot {
            Slot::Register(row) => &self.warp.registers[row as usize],
            Slot::Constant(row) => &self.launch.kernel.constants[row as usize],
        }
    }

    /// Writes the active lanes of a register.
    #[inline(always)]
    pub(crate) fn set(&mut self, slot: Slot, values: [u64; 32]) {
        let mask = self.mask;
        let row = &mut self[slot];
        if mask == u32::MAX {
            *row = values;
        } else {
            for lane in 0..32 {
                let keep = u64::from(mask >> lane & 1).wrapping_sub(1);
                row[lane] = row[lane] & keep | values[lane] & !keep;
            }
        }
    }

    /// The value of an operand that is the same in every active lane.
    pub(crate) fn uniform(&self, slot: Slot) -> u64 {
        self[slot][self.mask.trailing_zeros() as usize]
    }

    pub(crate) fn block(&mut self) -> &mut Block {
        &mut self.blocks[self.warp.rank]
    }

    pub(super) fn take_turn(&mut self) -> Result<Turn> {
        self.warp.paths.iter_mut().for_each(|path| path.is_waiting = false);
        (self.warp.awaits_predecessor, self.warp.awaits_mbarrier) = (false, false);
        let mut turn = Turn::Stuck;
        while let Some(position) = self.warp.paths.iter().position(|path| !path.is_waiting) {
            let path = self.warp.paths.remove(position);
            let next_path = self.warp.paths.get(position).map_or(usize::MAX, |path| path.pc);
            turn = turn.max(self.follow(path, next_path).map_err(|mut error| {
                let (block, thread) = (self.block().index, self.warp.first_thread as usize + self.lane);
                let instruction = &self.launch.kernel.program.instructions[self.pc];
                error.message += &format!("\n  in block {block:?}, thread {thread}, {instruction}");
                error
            })?);
        }
        Ok(turn)
    }

    /// Runs one path until it branches, waits or catches up with the next.
    fn follow(&mut self, path: Path, next_path: usize) -> Result<Turn> {
        self.pc = path.pc;
        while self.pc != next_path {
            match self.step(path.mask)? {
                Flow::Next => self.pc += 1,
                Flow::Wait => {
                    self.warp.add_path(self.pc, path.mask, true);
                    return Ok(if self.pc == path.pc { Turn::Stuck } else { Turn::Advanced });
                }
                Flow::Jump(target) => {
                    let is_spinning = target <= self.pc && std::mem::take(&mut self.warp.has_polled);
                    self.warp.add_path(target, self.mask, is_spinning);
                    self.warp.add_path(self.pc + 1, path.mask & !self.mask, false);
                    return Ok(if is_spinning { Turn::Spinning } else { Turn::Advanced });
                }
                Flow::Scattered => {
                    self.warp.add_path(self.pc + 1, path.mask & !self.mask, false);
                    return Ok(Turn::Advanced);
                }
                Flow::Exit => {
                    self.warp.add_path(self.pc + 1, path.mask & !self.mask, false);
                    self.warp.live &= !self.mask;
                    self.block().live_warps -= u32::from(self.warp.live == 0);
                    return Ok(Turn::Advanced);
                }
            }
        }
        self.warp.add_path(self.pc, path.mask, false);
        Ok(Turn::Advanced)
    }

    #[inline(always)]
    fn step(&mut self, present: u32) -> Result<Flow> {
        let instruction = &self.launch.kernel.code[self.pc];
        self.mask = match instruction.guard {
            Some((predicate, true)) => present & self.row(predicate).ballot(),
            Some((predicate, false)) => present & !self.row(predicate).ballot(),
            None => present,
        };
        if self.mask == 0 {
            return Ok(Flow::Next);
        }
        self.lane = self.mask.trailing_zeros() as usize;
        if present != self.warp.live {
            let needed = match instruction.members {
                Members::Any => 0,
                Members::WholeWarp => u32::MAX,
                Members::Listed(slot) => lanes(self.mask).fold(0, |needed, lane| needed | self[slot][lane] as u32),
            };
            if needed & self.warp.live & !present != 0 {
                return Ok(Flow::Wait);
            }
        }
        (instruction.run)(self)
    }
}
