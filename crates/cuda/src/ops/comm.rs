//! A tensor-parallel step's collectives: the all-reduce that completes a partial sum, and the all-gather of logits.

use bytemuck::{Pod, Zeroable};
use octavo_ops::{Program, Rank};
use octavo_resolver::{AllReduceProblem, CommBackend, CommPlan};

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

/// The sizes of what a model's ranks exchange.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CommShape {
    pub(crate) rank: Rank,
    pub(crate) hidden_size: usize,
    pub(crate) vocabulary: usize,
}

impl CommShape {
    pub(crate) fn of(program: &Program) -> Self {
        Self { rank: program.rank, hidden_size: program.head.input.width, vocabulary: program.vocabulary }
    }

    /// The logits that a rank computes; the last rank may have fewer.
    pub(crate) fn vocabulary_shard(&self) -> usize {
        self.vocabulary.div_ceil(self.rank.count)
    }

    /// One rank's inboxes, with every word marked as not yet arrived.
    pub(crate) fn new_inboxes(&self, memory: &mut Memory) -> Result<Ptr> {
        memory.filled(INBOXES * self.inbox_bytes(), 0xff)
    }

    fn gathered_row_bytes(&self) -> usize {
        self.rank.count * self.vocabulary_shard().next_multiple_of(4) * size_of::<f32>()
    }

    /// Room for both hops of a piece's all-reduce, and for at least one row of logits.
    fn inbox_bytes(&self) -> usize {
        (2 * (PIECE_TOKENS + MAX_RANKS) * self.hidden_size * size_of::<u16>()).max(self.gathered_row_bytes())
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

/// A rank's view of its tensor-parallel group, as plain data.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TpGroup {
    pub(crate) shape: CommShape,
    /// With none, NCCL carries the data.
    pub(crate) peers: Option<PeerBuffers>,
    pub(crate) ranks_share_cards: bool,
    /// See [`CommPlan::one_shot_max_tokens`].
    pub(crate) one_shot_max_tokens: usize,
}

impl TpGroup {
    /// The group that a plan describes, with buffers that lead nowhere.
    pub(crate) fn unconnected(program: &Program, plan: &CommPlan) -> Self {
        Self {
            shape: CommShape::of(program),
            peers: (plan.backend == CommBackend::Custom).then(PeerBuffers::default),
            ranks_share_cards: plan.problem.ranks_share_cards,
            one_shot_max_tokens: plan.one_shot_max_tokens,
        }
    }

    pub(crate) fn problem(&self) -> AllReduceProblem {
        let CommShape { rank, hidden_size, .. } = self.shape;
        AllReduceProblem { ranks: rank.count, hidden_size, ranks_share_cards: self.ranks_share_cards }
    }

    /// The memory that this rank's inboxes take.
    pub(crate) fn bytes(&self) -> usize {
        self.peers.map_or(0, |_| INBOXES * self.shape.inbox_bytes())
    }

    /// Queues `norm` on the sum of all ranks' partial sums.
    pub(crate) fn all_reduce_add_norm(&self, queue: &mut Queue, norm: FusedAddNorm) {
        // Each thread needs registers for a row of every rank. The same number at every size keeps the norm's bits.
        const MOST_THREADS: usize = 512;
        let Some(peers) = self.peers else { return nccl_all_reduce_add_norm(queue, norm) };
        let most_blocks = self.problem().waiting_blocks(queue.card);
        let is_two_shot = norm.tokens > self.one_shot_max_tokens;
        let kernel = self.kernel(ALL_REDUCE_KERNEL).flag("TWO_SHOT", is_two_shot);
        for first in (0..norm.tokens).step_by(PIECE_TOKENS) {
            let count = PIECE_TOKENS.min(norm.tokens - first);
            let grid = if is_two_shot { [count.min(most_blocks), 1, 1] } else { [count, self.shape.rank.count, 1] };
            let peers = self.next_inboxes(queue, peers);
            queue.push(norm.launch(kernel.clone(), grid, MOST_THREADS).value(peers).int(first).int(count));
        }
    }

    /// Room for this rank's shard of some rows of logits.
    pub(crate) fn logits_shard(&self, queue: &mut Queue, rows: usize) -> Logits {
        let stride = self.shape.vocabulary_shard().next_multiple_of(4);
        Logits { start: queue.scratch::<f32>(rows * stride), stride }
    }

    /// Fills `all` from each rank's [`Self::logits_shard`], which the queue's last launch completes.
    pub(crate) fn all_gather_logits(&self, queue: &mut Queue, own: Logits, rows: usize, all: Logits) {
        const THREADS: usize = 1024;
        let shape = self.shape;
        let most_blocks = self.problem().waiting_blocks(queue.card);
        let kernel = self.kernel("comm/all_gather_logits.cu").flag("SENDS", self.peers.is_some());
        let launch = |shards: Ptr, first: usize, rows: usize, peers: PeerBuffers| {
            let blocks = (rows * shape.gathered_row_bytes()).div_ceil(16 * THREADS).min(most_blocks);
            let launch = kernel.clone().launch([blocks, 1, 1], THREADS);
            let launch = launch.ptr(shards).int(rows).int(shape.vocabulary_shard());
            launch.ptr(all.start.add::<f32>(first * all.stride)).int(all.stride).int(shape.vocabulary).value(peers)
        };
        let Some(peers) = self.peers else {
            let shards = queue.scratch::<u8>(rows * shape.gathered_row_bytes());
            queue.follow_with(Collective::GatherF32 { own: own.start, count: rows * own.stride, all: shards });
            return queue.push(launch(shards, 0, rows, PeerBuffers::default()).in_order());
        };
        let piece = shape.inbox_bytes() / shape.gathered_row_bytes();
        for first in (0..rows).step_by(piece) {
            let peers = self.next_inboxes(queue, peers);
            queue.push(launch(own.start.add::<f32>(first * own.stride), first, piece.min(rows - first), peers));
        }
    }

    fn kernel(&self, file: &'static str) -> Kernel {
        Kernel::new(file).with("RANKS", self.shape.rank.count).flag("SHARES_CARD", self.ranks_share_cards)
    }

    /// Points at the inboxes of the queue's next collective. Every step has more than one.
    fn next_inboxes(&self, queue: &mut Queue, mut peers: PeerBuffers) -> PeerBuffers {
        let inbox = queue.collectives.checked_sub(1).map_or(0, |later| 1 + later % 2);
        queue.collectives += 1;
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
    let next = queue.launches.len();
    FusedAddNorm { partial: PartialSum::whole(rows), ..norm }.queue(queue);
    queue.launches[next].pdl = false;
}
