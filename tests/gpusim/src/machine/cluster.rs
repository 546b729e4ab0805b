//! The blocks that run together. Each warp runs until it must wait, which skews them as far as is legal.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::barrier::{Barrier, Mbarrier};
use super::grid::{Launch, coordinates};
use super::races::{Clock, Shadow};
use super::tensor_memory::TensorMemory;
use super::warp::{Context, Row, Turn, Warp};
use crate::card::CARD;
use crate::error::{Result, fail, require};
use crate::heap::poison;

pub(super) struct Cluster {
    warps: Vec<Warp>,
    blocks: Vec<Block>,
    barrier: Barrier,
}

pub(crate) struct Block {
    pub index: [u32; 3],
    pub live_warps: u32,
    pub shared: Box<[u8]>,
    pub shadow: Shadow,
    pub barriers: [Barrier; 16],
    /// By offset in shared memory.
    pub mbarriers: BTreeMap<usize, Mbarrier>,
    /// What has passed through memory fences, which order flags in shared memory.
    pub fenced: Clock,
    pub tensor_memory: Option<TensorMemory>,
    pub may_allocate: bool,
    /// Whether `griddepcontrol.wait` lets warps pass. It does so as late as it can.
    pub predecessor_is_done: bool,
}

impl Block {
    fn check_end(&self) -> Result {
        let Self { index, tensor_memory, mbarriers, .. } = self;
        require!(tensor_memory.is_none(), LAUNCH_FAILED, "a block has ended without freeing its tensor memory");
        // On a card what was sent may still be on its way, and faults if it finds the block gone.
        for (offset, mbarrier) in mbarriers {
            require!(
                mbarrier.phases_seen >= mbarrier.phases_to_see,
                LAUNCH_FAILED,
                "block {index:?} has ended without waiting for what another sent to its mbarrier at offset {offset}"
            );
        }
        Ok(())
    }
}

impl Cluster {
    pub(super) fn new(launch: &Launch, number: u32) -> Result<Self> {
        let mut cluster = Self { warps: Vec::new(), blocks: Vec::new(), barrier: Barrier::default() };
        let blocks = launch.cluster.iter().product();
        let warps = (blocks * launch.threads().div_ceil(32)) as usize;
        for rank in 0..blocks {
            let index = launch.block_index(number, rank);
            for first_thread in (0..launch.threads()).step_by(32) {
                let clocks = [0, warps].map(|first| Clock::start(number, first + cluster.warps.len()));
                let mut warp = Warp::new(launch, clocks, rank as usize, first_thread);
                for (name, slot) in &launch.kernel.program.specials {
                    *warp.register(*slot) = special(name, launch, index, rank, first_thread)?;
                }
                cluster.warps.push(warp);
            }
            let mut shared = vec![0; launch.kernel.program.shared_bytes + launch.dynamic_shared].into_boxed_slice();
            poison(&mut shared);
            cluster.blocks.push(Block {
                index,
                live_warps: launch.threads().div_ceil(32),
                shadow: Shadow::new(shared.len()),
                shared,
                barriers: Default::default(),
                mbarriers: BTreeMap::new(),
                fenced: Clock::default(),
                tensor_memory: None,
                may_allocate: true,
                predecessor_is_done: false,
            });
        }
        Ok(cluster)
    }

    pub(super) fn is_finished(&self) -> bool {
        self.blocks.iter().all(|block| block.live_warps == 0)
    }

    /// Runs until every warp has ended, or one is spinning on memory.
    pub(super) fn run(&mut self, launch: &Launch) -> Result {
        while !self.is_finished() {
            let mut round = Turn::Stuck;
            for warp in self.warps.iter_mut().filter(|warp| warp.live != 0) {
                round = round.max(Context::new(launch, warp, &mut self.blocks, &mut self.barrier).take_turn()?);
            }
            if round != Turn::Advanced && self.warps.iter().any(|warp| warp.awaits_predecessor) {
                // An earlier kernel may wait for another rank for far longer than a kernel waits on an mbarrier.
                require!(
                    round == Turn::Spinning || !self.warps.iter().any(|warp| warp.awaits_mbarrier),
                    LAUNCH_TIMEOUT,
                    "a bounded wait lasts as long as an earlier kernel runs{}",
                    self.describe_waits(launch)
                );
                self.blocks.iter_mut().for_each(|block| block.predecessor_is_done = true);
                continue;
            }
            require!(round != Turn::Stuck, LAUNCH_TIMEOUT, "deadlock{}", self.describe_waits(launch));
            if round == Turn::Spinning {
                return Ok(());
            }
        }
        self.blocks.iter().try_for_each(Block::check_end)
    }

    pub(super) fn describe_waits(&self, launch: &Launch) -> String {
        let mut text = String::new();
        for (rank, block) in self.blocks.iter().enumerate() {
            let _ = write!(text, "\n  in block {:?}", block.index);
            let mut places = BTreeMap::<_, Vec<_>>::new();
            for warp in self.warps.iter().filter(|warp| warp.rank == rank) {
                warp.paths
                    .iter()
                    .for_each(|path| places.entry((path.pc, path.mask)).or_default().push(warp.in_block()));
            }
            for ((pc, mask), warps) in places {
                let instruction = &launch.kernel.program.instructions[pc];
                let _ = write!(text, "\n  warps {warps:?}, lanes {mask:#x}, wait before {instruction}");
            }
            for (offset, mbarrier) in &block.mbarriers {
                let _ = write!(text, "\n  the mbarrier at offset {offset} {mbarrier}");
            }
        }
        text
    }
}

/// The value of a register such as `%tid.x` in each lane of a warp.
fn special(name: &str, launch: &Launch, block: [u32; 3], rank: u32, first_thread: u32) -> Result<Row> {
    let (stem, axis) = name.split_once('.').map_or((name, 0), |(stem, axis)| (stem, "xyz".find(axis).unwrap_or(0)));
    let by_lane = |value: &dyn Fn(u32) -> u32| Ok(Row(std::array::from_fn(|lane| value(lane as u32).into())));
    let uniform = match stem {
        "%tid" => return by_lane(&|lane| coordinates(first_thread + lane, launch.block)[axis]),
        "%laneid" => return by_lane(&|lane| lane),
        "%lanemask_eq" => return by_lane(&|lane| 1 << lane),
        "%lanemask_lt" => return by_lane(&|lane| !(u32::MAX << lane)),
        "%lanemask_le" => return by_lane(&|lane| u32::MAX >> (31 - lane)),
        "%lanemask_gt" => return by_lane(&|lane| !(u32::MAX >> (31 - lane))),
        "%lanemask_ge" => return by_lane(&|lane| u32::MAX << lane),
        "WARP_SZ" => 32,
        "%warpid" => first_thread / 32,
        "%ntid" => launch.block[axis],
        "%ctaid" => block[axis],
        "%nctaid" => launch.grid[axis],
        "%clusterid" => block[axis] / launch.cluster[axis],
        "%nclusterid" => launch.grid[axis] / launch.cluster[axis],
        "%cluster_ctaid" => block[axis] % launch.cluster[axis],
        "%cluster_nctaid" => launch.cluster[axis],
        "%cluster_ctarank" => rank,
        "%cluster_nctarank" => launch.cluster.iter().product(),
        "%smid" => block[0] % CARD.sms as u32,
        "%nsmid" => CARD.sms as u32,
        "%dynamic_smem_size" => launch.dynamic_shared as u32,
        _ => fail!(NOT_SUPPORTED, "the register `{name}` is not simulated"),
    };
    Ok(Row([uniform.into(); 32]))
}
