//! A step's collectives. Here are those of tensor parallelism: the all-reduce that completes a partial sum, the
//! gathering of logits, and the all-to-all of context parallelism; and those that leave ranks their `shares` of rows.
//! Data parallelism has a `dispatch` of each `piece` of the ranks' rows.

mod dispatch;
mod piece;
mod shares;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use octavo_ops::{Op, Program, Rank};
use octavo_resolver::{AllReduceProblem, CommBackend, CommPlan};

pub(crate) use self::dispatch::{COMBINE_KERNEL, DISPATCH_KERNEL};
pub(crate) use self::piece::{MAX_DP_RANKS, Piece, share_of};
use self::shares::SharesParams;
pub(crate) use self::shares::{GATHER_ROWS_KERNEL, GatheredRows, REDUCE_SCATTER_KERNEL, Shares};
use super::batch::groups;
use super::norm::FusedAddNorm;
use super::queue::Queue;
use super::tensor::{Logits, PartialSum};
use crate::driver::{Collective, Kernel, Memory, Ptr};
use crate::error::Result;

pub(crate) const ALL_REDUCE_KERNEL: &str = "comm/all_reduce_add_norm.cu";
const MAX_RANKS: usize = AllReduceProblem::MAX_CUSTOM_RANKS;
const PIECE_TOKENS: usize = AllReduceProblem::PIECE_TOKENS;
/// A step's first collective has an inbox to itself and the later ones alternate between two, so that consecutive
/// collectives never share one, across steps too.
const INBOXES: usize = 3;
/// The unit of an inbox.
const PLACE_BYTES: usize = 16;
/// Each thread needs registers for a row of every rank. The same number at every size keeps the norm's bits.
const MOST_NORM_THREADS: usize = 512;
/// The most that an all-to-all sends to one rank for a row: a page of latent KV, or the queries of 64 heads.
const MOST_PART_BYTES: usize = 72 << 10;

/// The sizes of what a model's ranks exchange.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CommShape {
    pub(crate) rank: Rank,
    /// This many consecutive ranks are tensor-parallel.
    pub(crate) tp: usize,
    pub(crate) hidden_size: usize,
    pub(crate) vocabulary: usize,
    /// For data-parallel ranks, the most experts that a router chooses among.
    pub(crate) dispatched_experts: Option<usize>,
}

impl CommShape {
    pub(crate) fn of(program: &Program) -> Self {
        let experts = program.all_ops().map(|op| if let Op::Experts(op) = op { op.routing.experts } else { 0 });
        Self {
            rank: program.rank,
            tp: program.mesh.tp,
            hidden_size: program.head.input.width,
            vocabulary: program.vocabulary,
            dispatched_experts: experts.max().filter(|_| program.mesh.dp > 1),
        }
    }

    pub(crate) fn tp_rank(&self) -> Rank {
        Rank { index: self.rank.index % self.tp, count: self.tp }
    }

    fn tensor_parallel(&self) -> Self {
        Self { rank: self.tp_rank(), dispatched_experts: None, ..*self }
    }

    /// The logits that a rank computes; the last rank may have fewer.
    pub(crate) fn vocabulary_shard(&self) -> usize {
        self.vocabulary.div_ceil(self.rank.count)
    }

    /// One rank's inboxes, with every word marked as not yet arrived.
    pub(crate) fn new_inboxes(&self, memory: &mut Memory) -> Result<Ptr> {
        memory.filled(self.all_inbox_bytes(), 0xff)
    }

    fn all_inbox_bytes(&self) -> usize {
        let all_reduces = self.tp > 1 || self.dispatched_experts.is_none();
        self.tp_inboxes_start() + if all_reduces { INBOXES * self.tensor_parallel().inbox_bytes() } else { 0 }
    }

    /// A dispatch has the first inbox, and a combine the second.
    fn tp_inboxes_start(&self) -> usize {
        self.dispatched_experts.map_or(0, |experts| 2 * self.dispatch_inbox_bytes(experts))
    }

    fn gathered_row_bytes(&self) -> usize {
        self.rank.count * self.vocabulary_shard().next_multiple_of(4) * size_of::<f32>()
    }

    fn inbox_bytes(&self) -> usize {
        if let Some(experts) = self.dispatched_experts {
            return self.dispatch_inbox_bytes(experts);
        }
        // Room for both hops of a piece's all-reduce, and for at least one row of logits or of an all-to-all.
        (2 * (PIECE_TOKENS + MAX_RANKS) * self.hidden_size * size_of::<u16>())
            .max(self.gathered_row_bytes())
            .max(self.rank.count * MOST_PART_BYTES)
    }
}

/// The struct of `kernels/comm/inbox.cuh`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PeerBuffers {
    pub(crate) inboxes: [Ptr; MAX_RANKS],
    pub(crate) gave_up: Ptr,
    pub(crate) report: Ptr,
    pub(crate) patience_clocks: u64,
    pub(crate) rank: u64,
}

/// A rank's view of all ranks, as plain data. All of them dispatch, and its [tensor-parallel](Self::tensor_parallel)
/// part all-reduces.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RankGroup {
    pub(crate) shape: CommShape,
    /// With none, NCCL carries the data.
    pub(crate) peers: Option<PeerBuffers>,
    pub(crate) ranks_share_cards: bool,
    /// See [`CommPlan::one_shot_max_tokens`].
    pub(crate) one_shot_max_tokens: usize,
}

impl RankGroup {
    /// The group that a plan describes, with buffers that lead nowhere.
    pub(crate) fn unconnected(program: &Program, plan: &CommPlan) -> Self {
        Self {
            shape: CommShape::of(program),
            peers: (plan.backend == CommBackend::Custom).then(PeerBuffers::default),
            ranks_share_cards: plan.problem.ranks_share_cards,
            one_shot_max_tokens: plan.one_shot_max_tokens,
        }
    }

    /// Gives the rank mirrors for peers: what it sends to one comes back as that one's. So it does all its own work, on
    /// wrong numbers, and can be timed alone. That holds for the collectives of layers without context parallelism.
    pub(crate) fn facing_mirrors(self, memory: &mut Memory) -> Result<Self> {
        let row_bytes = self.shape.hidden_size * size_of::<u16>();
        let start = memory.filled(self.shape.all_inbox_bytes() + MAX_RANKS * row_bytes, 0xff)?;
        let peers = PeerBuffers {
            inboxes: std::array::from_fn(|rank| start.add_bytes(rank * row_bytes)),
            gave_up: memory.zeroed(size_of::<u32>())?,
            report: memory.zeroed(size_of::<u32>())?,
            patience_clocks: 1 << 32,
            rank: self.shape.rank.index as u64,
        };
        Ok(Self { peers: Some(peers), ..self })
    }

    /// The ranks that share this one's rows.
    pub(crate) fn tensor_parallel(self) -> Self {
        let shape = self.shape.tensor_parallel();
        let first = self.shape.rank.index - shape.rank.index;
        let of_part = |mut peers: PeerBuffers| {
            peers.inboxes.rotate_left(first);
            let inboxes = peers.inboxes.map(|start| start.add_bytes(self.shape.tp_inboxes_start()));
            PeerBuffers { inboxes, rank: shape.rank.index as u64, ..peers }
        };
        Self { shape, peers: self.peers.map(of_part), ..self }
    }

    pub(crate) fn problem(&self) -> AllReduceProblem {
        let CommShape { rank, hidden_size, .. } = self.shape;
        AllReduceProblem { ranks: rank.count, hidden_size, ranks_share_cards: self.ranks_share_cards }
    }

    /// The memory that this rank's inboxes take.
    pub(crate) fn bytes(&self) -> usize {
        self.peers.map_or(0, |_| self.shape.all_inbox_bytes())
    }

    /// Queues `norm` on the sum of all ranks' partial sums.
    pub(crate) fn all_reduce_add_norm(&self, queue: &mut Queue, norm: FusedAddNorm) {
        let Some(peers) = self.peers else { return nccl_all_reduce_add_norm(queue, norm) };
        let most_blocks = self.problem().waiting_blocks(queue.card);
        let is_two_shot = norm.tokens > self.one_shot_max_tokens;
        let kernel = self.kernel(ALL_REDUCE_KERNEL).flag("TWO_SHOT", is_two_shot);
        for first in (0..norm.tokens).step_by(PIECE_TOKENS) {
            let count = PIECE_TOKENS.min(norm.tokens - first);
            let grid = if is_two_shot { [count.min(most_blocks), 1, 1] } else { [count, self.shape.rank.count, 1] };
            let peers = self.next_inboxes(queue, peers);
            queue.push(norm.launch(kernel.clone(), grid, MOST_NORM_THREADS).value(peers).int(first).int(count));
        }
    }

    /// Room for this rank's shard of some rows of logits.
    pub(crate) fn logits_shard(&self, queue: &mut Queue, rows: usize) -> Logits {
        let stride = self.shape.vocabulary_shard().next_multiple_of(4);
        Logits { start: queue.scratch::<f32>(rows * stride), stride }
    }

    /// Joins each rank's [`Self::logits_shard`], which the queue's last launch completes. `joined` gets all the rows, or
    /// this rank's share of them, with room for the longest.
    pub(crate) fn gather_logits(
        &self,
        queue: &mut Queue,
        own: Logits,
        (rows, shares): (usize, Option<Shares>),
        joined: Logits,
    ) {
        const THREADS: usize = 1024;
        let shape = self.shape;
        let most_blocks = self.problem().waiting_blocks(queue.card);
        let kernel = self.kernel("comm/all_gather_logits.cu").flag("SENDS", self.peers.is_some());
        let launch = |shards: Ptr, (rows, piece): (Range<usize>, SharesParams), peers: PeerBuffers| {
            let blocks = (rows.len() * shape.gathered_row_bytes()).div_ceil(PLACE_BYTES * THREADS).min(most_blocks);
            let launch = kernel.clone().launch([blocks, 1, 1], THREADS).ptr(shards).int(shape.vocabulary_shard());
            let launch = launch.ptr(joined.skip(rows.start).start).int(joined.stride).int(shape.vocabulary);
            launch.int(shares.is_none().into()).value(piece).value(peers)
        };
        let most_rows = if self.peers.is_some() { shape.inbox_bytes() / shape.gathered_row_bytes() } else { rows };
        for piece in shares.unwrap_or(Shares::undivided(rows)).pieces(most_rows) {
            if let Some(peers) = self.peers {
                let peers = self.next_inboxes(queue, peers);
                queue.push(launch(own.start, piece, peers));
            } else {
                let shards = queue.scratch::<u8>(rows * shape.gathered_row_bytes());
                queue.follow_with(Collective::GatherF32 { own: own.start, count: rows * own.stride, all: shards });
                queue.push(launch(shards, piece, PeerBuffers::default()));
            }
        }
    }

    /// Fills `all`, `[rows, ranks, part_bytes]`, from each rank's `[rows, parts, part_bytes]`, which the queue's last launch
    /// completes. There is a part for each rank, or a single one for all.
    pub(crate) fn all_to_all(&self, queue: &mut Queue, own: Ptr, [rows, parts, part_bytes]: [usize; 3], all: Ptr) {
        const THREADS: usize = 1024;
        assert!(part_bytes <= MOST_PART_BYTES, "a row fits an inbox");
        let Rank { index, count } = self.shape.rank;
        let most_blocks = self.problem().waiting_blocks(queue.card);
        let kernel = self.kernel("comm/all_to_all.cu").flag("SENDS", self.peers.is_some());
        let launch = |from: Ptr, rows: Range<usize>, peers: PeerBuffers| {
            let blocks = (rows.len() * count * part_bytes).div_ceil(16 * THREADS).min(most_blocks);
            let launch = kernel.clone().launch([blocks, 1, 1], THREADS).ptr(from).int(rows.len()).int(parts);
            launch.int(part_bytes / 16).int(index).ptr(all.add_bytes(rows.start * count * part_bytes)).value(peers)
        };
        let Some(peers) = self.peers else {
            return queue.scope(|queue| {
                let gathered = queue.scratch::<u8>(count * rows * parts * part_bytes);
                queue.follow_with(Collective::GatherF32 { own, count: rows * parts * part_bytes / 4, all: gathered });
                queue.push(launch(gathered, 0..rows, PeerBuffers::default()));
            });
        };
        for piece in groups(0..rows, self.shape.inbox_bytes() / (count * part_bytes)) {
            let peers = self.next_inboxes(queue, peers);
            queue.push(launch(own.add_bytes(piece.start * parts * part_bytes), piece, peers));
        }
    }

    fn kernel(&self, file: &'static str) -> Kernel {
        Kernel::new(file).with("RANKS", self.shape.rank.count).flag("SHARES_CARD", self.ranks_share_cards)
    }

    /// Points at the inboxes of the queue's next collective. Every step has more than one.
    fn next_inboxes(&self, queue: &mut Queue, peers: PeerBuffers) -> PeerBuffers {
        let inbox = queue.collectives.checked_sub(1).map_or(0, |later| 1 + later % 2);
        queue.collectives += 1;
        self.inboxes(peers, inbox)
    }

    fn inboxes(&self, mut peers: PeerBuffers, inbox: usize) -> PeerBuffers {
        peers.inboxes = peers.inboxes.map(|start| start.add_bytes(inbox * self.shape.inbox_bytes()));
        peers
    }
}

fn nccl_all_reduce_add_norm(queue: &mut Queue, norm: FusedAddNorm) {
    let PartialSum { mut rows, terms, places, .. } = norm.partial;
    if terms > 1 || places.is_some() || rows.stride != rows.width {
        // NCCL takes packed rows. An add-and-norm that starts a residual leaves the sum of the terms in it.
        rows = queue.scratch_rows(norm.tokens, rows.width);
        FusedAddNorm {
            scale: 1.0,
            residual: Some(rows),
            starts_residual: true,
            output: None,
            fp8_output: None,
            ..norm
        }
        .queue(queue);
    }
    queue.follow_with(Collective::SumBf16 { values: rows.start, count: norm.tokens * rows.width });
    FusedAddNorm { partial: PartialSum::whole(rows), ..norm }.queue(queue);
}
