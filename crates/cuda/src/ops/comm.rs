//! What ranks do together in a step: complete a partial sum, and gather the logits.
//!
//! This file queues those launches. `communicator` connects the ranks at start-up, once a `trial` of the exchanges
//! in `checks` has passed on the connection.

use bytemuck::{Pod, Zeroable};
use octavo_ops::{Program, Rank};

use crate::driver::Ptr;
use crate::driver::{Collective, Kernel};
use crate::ops::norm::AddNorm;
use crate::ops::queue::Queue;
use crate::ops::tensor::{Logits, PartialSum};

/// The most ranks that our own kernels join; see `kernels/comm/inbox.cuh`.
pub(crate) const MAX_PEERS: usize = 8;
/// One for a step's first exchange and two that take turns after it, so that neighbours differ across steps too.
pub(crate) const INBOXES: usize = 3;
/// A larger step is summed in pieces, which bounds the inboxes.
pub(crate) const PIECE_TOKENS: usize = 1024;

/// The sizes of what a model's ranks exchange.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CommShape {
    pub(crate) rank: Rank,
    pub(crate) hidden: usize,
    pub(crate) vocabulary: usize,
}

impl CommShape {
    pub(crate) fn of(program: &Program) -> Self {
        Self { rank: program.rank, hidden: program.head.input.width, vocabulary: program.vocabulary }
    }

    /// The logits of each rank but the last.
    pub(crate) fn share(&self) -> usize {
        self.vocabulary.div_ceil(self.rank.count)
    }

    fn gathered_row_bytes(&self) -> usize {
        self.rank.count * self.share().next_multiple_of(4) * size_of::<f32>()
    }

    /// A piece's terms and its results, or at least one row of logits.
    pub(crate) fn inbox_bytes(&self) -> usize {
        (2 * (PIECE_TOKENS + MAX_PEERS) * self.hidden * size_of::<u16>()).max(self.gathered_row_bytes())
    }
}

/// The struct of `kernels/comm/inbox.cuh`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PeerBuffers {
    pub(crate) inboxes: [Ptr; MAX_PEERS],
    pub(crate) gave_up: Ptr,
    pub(crate) report: Ptr,
    pub(crate) patience_clocks: u64,
    pub(crate) rank: u64,
}

/// A rank's view of the others, as plain data.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TpGroup {
    pub(crate) shape: CommShape,
    /// With none, NCCL carries the data.
    pub(crate) peers: Option<PeerBuffers>,
    pub(crate) shares_card: bool,
}

impl TpGroup {
    /// For planning: the connection that a node with a GPU for each rank would get, leading nowhere.
    pub(crate) fn planned(program: &Program) -> Option<Self> {
        let peers = (program.rank.count <= MAX_PEERS).then(PeerBuffers::default);
        (program.rank.count > 1).then(|| Self { shape: CommShape::of(program), peers, shares_card: false })
    }

    /// The memory of its inboxes.
    pub(crate) fn bytes(&self) -> usize {
        self.peers.map_or(0, |_| INBOXES * self.shape.inbox_bytes())
    }

    /// Queues `norm` on the sum of all ranks' partial sums.
    pub(crate) fn add_norm(&self, queue: &mut Queue, norm: AddNorm) {
        // Each needs registers for a row of every rank. The same number at every size keeps the norm's bits.
        const MOST_THREADS: usize = 512;
        let Some(peers) = self.peers else { return add_norm_through_nccl(queue, norm) };
        let (ranks, blocks) = (self.shape.rank.count, self.waiting_blocks(queue));
        let scatters = norm.tokens > blocks || norm.tokens * ranks > queue.card.sms.min(PIECE_TOKENS);
        let kernel = self.kernel("comm/all_reduce_add_norm.cu").flag("TWO_SHOT", scatters);
        for first in (0..norm.tokens).step_by(PIECE_TOKENS) {
            let count = PIECE_TOKENS.min(norm.tokens - first);
            let grid = if scatters { [count.min(blocks), 1, 1] } else { [count, ranks, 1] };
            let peers = self.take_turn(queue, peers);
            queue.push(norm.launch(kernel.clone(), grid, MOST_THREADS).value(peers).int(first).int(count));
        }
    }

    /// Room for this rank's share of some rows of logits.
    pub(crate) fn own_logits(&self, queue: &mut Queue, rows: usize) -> Logits {
        let stride = self.shape.share().next_multiple_of(4);
        Logits { start: queue.scratch::<f32>(rows * stride), stride }
    }

    /// Fills `all` from each rank's [`Self::own_logits`], which the queue's last launch completes.
    pub(crate) fn gather_logits(&self, queue: &mut Queue, own: Logits, rows: usize, all: Logits) {
        const THREADS: usize = 1024;
        let (shape, most_blocks) = (self.shape, self.waiting_blocks(queue));
        let kernel = self.kernel("comm/all_gather_logits.cu").flag("SENDS", self.peers.is_some());
        let launch = |parts: Ptr, first: usize, rows: usize, peers: PeerBuffers| {
            let blocks = (rows * shape.gathered_row_bytes()).div_ceil(16 * THREADS).min(most_blocks);
            let launch = kernel.clone().launch([blocks, 1, 1], THREADS).ptr(parts).int(rows).int(shape.share());
            launch.ptr(all.start.add::<f32>(first * all.stride)).int(all.stride).int(shape.vocabulary).value(peers)
        };
        let Some(peers) = self.peers else {
            let parts = queue.scratch::<u8>(rows * shape.gathered_row_bytes());
            queue.follow_with(Collective::GatherF32 { own: own.start, count: rows * own.stride, all: parts });
            return queue.push(launch(parts, 0, rows, PeerBuffers::default()).in_order());
        };
        let piece = shape.inbox_bytes() / shape.gathered_row_bytes();
        for first in (0..rows).step_by(piece) {
            let peers = self.take_turn(queue, peers);
            queue.push(launch(own.start.add::<f32>(first * own.stride), first, piece.min(rows - first), peers));
        }
    }

    fn kernel(&self, file: &'static str) -> Kernel {
        Kernel::new(file).with("RANKS", self.shape.rank.count).flag("SHARES_CARD", self.shares_card)
    }

    /// How many blocks may wait for peers. On a shared card they must leave room for the peers' largest clusters.
    fn waiting_blocks(&self, queue: &Queue) -> usize {
        if self.shares_card { queue.card.sms.div_ceil(4) } else { queue.card.sms }
    }

    /// Points at the inboxes of the queue's next exchange. Every step has more than one.
    fn take_turn(&self, queue: &mut Queue, mut peers: PeerBuffers) -> PeerBuffers {
        let inbox = queue.exchanges.checked_sub(1).map_or(0, |later| 1 + later % 2);
        queue.exchanges += 1;
        peers.inboxes = peers.inboxes.map(|start| start.add_bytes(inbox * self.shape.inbox_bytes()));
        peers
    }
}

fn add_norm_through_nccl(queue: &mut Queue, norm: AddNorm) {
    let PartialSum { mut rows, terms, places, .. } = norm.partial;
    if terms > 1 || places.is_some() || rows.stride != rows.width {
        // A residual that starts here is the sum of the terms.
        rows = queue.scratch_rows(norm.tokens, rows.width);
        AddNorm { scale: 1.0, residual: Some(rows), starts_residual: true, output: None, fp8_output: None, ..norm }
            .queue(queue);
    }
    queue.follow_with(Collective::SumBf16 { values: rows.start, count: norm.tokens * rows.width });
    let next = queue.launches.len();
    AddNorm { partial: PartialSum::whole(rows), ..norm }.queue(queue);
    queue.launches[next].pdl = false;
}
