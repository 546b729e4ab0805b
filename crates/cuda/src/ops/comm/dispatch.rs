//! A data-parallel step's collectives: the dispatch of tokens to the ranks that hold their experts, and the combine that
//! brings the sums back. Each has a half that sends and one that waits, and other work may lie between them.

use bytemuck::{Pod, Zeroable};
use octavo_ops::SCALE_BLOCK;

use super::piece::{PIECE_ROWS, Piece};
use super::{CommShape, PLACE_BYTES, PeerBuffers, RankGroup};
use crate::driver::{Collective, Kernel, Launch, Ptr};
use crate::ops::moe::Router;
use crate::ops::norm::row_threads;
use crate::ops::queue::Queue;
use crate::ops::tensor::{Fp8Rows, Input, Logits, PartialSum, Rows, StridedRows};

pub(crate) const DISPATCH_KERNEL: &str = "comm/dispatch_send.cu";
pub(crate) const COMBINE_KERNEL: &str = "comm/combine_send.cu";
const SENDER_THREADS: usize = 256;
const COMBINE_SENDER_THREADS: usize = 512;
/// A thread polls for its chunks in turn, so it gets as few as can be.
const COMBINE_RECEIVER_THREADS: usize = 1024;
/// A token takes two trips to memory, for its header and its body, so an SM receives several at once.
const RECEIVERS_AN_SM: usize = 8;
const RECEIVER_THREADS: usize = 256;

/// The struct of `kernels/comm/dispatch.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TokenRows {
    logits: Ptr,
    values: Ptr,
    scales: Ptr,
    value_stride: i32,
    scale_stride: i32,
}

impl TokenRows {
    fn new(input: Input, logits: Logits) -> Self {
        let (values, row_bytes) = match input.fp8 {
            Some(fp8) => (fp8.values, fp8.width),
            None => (input.rows.start, input.rows.stride * size_of::<u16>()),
        };
        let (scales, scale_stride) = input.fp8.map_or((Ptr::NULL, 0), |fp8| (fp8.scales, fp8.scale_stride as i32));
        Self { logits: logits.start, values, scales, value_stride: (row_bytes / PLACE_BYTES) as i32, scale_stride }
    }
}

/// What one token takes in an inbox; see `kernels/comm/dispatch.cuh`.
fn token_bytes(width: usize, experts: usize, is_fp8: bool) -> usize {
    let values = if is_fp8 { width + (width / SCALE_BLOCK).next_multiple_of(4) * 4 } else { width * size_of::<u16>() };
    PLACE_BYTES + experts.next_multiple_of(4) * size_of::<f32>() + values
}

impl CommShape {
    /// Room for a greeting and a whole piece from every rank.
    pub(super) fn dispatch_inbox_bytes(&self, experts: usize) -> usize {
        self.rank.count * (PLACE_BYTES + PIECE_ROWS * token_bytes(self.hidden_size, experts, false))
    }
}

/// A piece whose tokens this rank has sent. Its memory lasts as long as the scope in which it was made.
pub(crate) struct Dispatch<'a> {
    group: RankGroup,
    piece: &'a Piece,
    is_fp8: bool,
    is_ue8m0: bool,
    experts: usize,
    /// `u32 [own rows]`: a bit for each rank that was sent the token.
    holders: Ptr,
    /// Where NCCL gathers.
    outboxes: Ptr,
}

impl RankGroup {
    /// Sends this rank's rows of the piece: as FP8 if `own` has that copy, which must be so on all ranks or none.
    pub(crate) fn dispatch<'a>(self, queue: &mut Queue, piece: &'a Piece, own: Input, router: &Router) -> Dispatch<'a> {
        let rank = self.shape.rank;
        let rows = piece.rows_of(rank.index).len();
        let (is_fp8, experts) = (own.fp8.is_some(), router.routing.experts);
        assert_eq!(router.logits.stride, experts.next_multiple_of(4), "logits travel as whole rows");
        let nccl_token_bytes = if self.peers.is_some() { 0 } else { token_bytes(own.rows.width, experts, is_fp8) };
        let outboxes = queue.scratch::<u8>(rank.count * piece.most_rows * nccl_token_bytes);
        let nccl_bytes = piece.longest() * nccl_token_bytes;
        let outbox = outboxes.add_bytes(rank.index * nccl_bytes);
        let is_ue8m0 = own.fp8.is_some_and(|fp8| fp8.is_ue8m0);
        let dispatch =
            Dispatch { group: self, piece, is_fp8, is_ue8m0, experts, holders: queue.scratch::<u32>(rows), outboxes };

        let kernel = router.specialise(dispatch.token_kernel(DISPATCH_KERNEL, SENDER_THREADS));
        let launch = kernel.launch([rows.max(1), 1, 1], SENDER_THREADS);
        let launch = launch.value(router.argument()).value(TokenRows::new(own, router.logits));
        queue.push(dispatch.with_inbox(launch.ptr(dispatch.holders).ptr(outbox), 0));
        if self.peers.is_none() {
            queue.follow_with(Collective::DispatchF32 {
                own: outbox,
                count: nccl_bytes / size_of::<f32>(),
                all: outboxes,
            });
        }
        dispatch
    }
}

impl Dispatch<'_> {
    /// Waits for all ranks' tokens, and gives them as the input and router of this rank's experts.
    pub(crate) fn receive(&self, queue: &mut Queue, own_router: &Router) -> (Input, Router) {
        let tokens = self.piece.total();
        let width = self.group.shape.hidden_size;
        let fp8 = self.is_fp8.then(|| Fp8Rows { is_ue8m0: self.is_ue8m0, ..queue.scratch_fp8(tokens, width) });
        let input = Input { tokens, rows: queue.scratch_rows(if self.is_fp8 { 0 } else { tokens }, width), fp8 };
        let stride = own_router.logits.stride;
        let logits = Logits { start: queue.scratch::<f32>(tokens * stride), stride };
        let positions = queue.scratch::<i32>(tokens);

        let kernel = self.token_kernel("comm/dispatch_receive.cu", RECEIVER_THREADS).with("EXPERTS", self.experts);
        // On a shared card, waiting blocks must leave whole SMs to the peers.
        let together = if self.group.ranks_share_cards { 1 } else { RECEIVERS_AN_SM };
        let blocks = together * self.waiting_blocks(queue, tokens.div_ceil(together));
        let launch = kernel.launch([blocks, 1, 1], RECEIVER_THREADS);
        queue.push(self.with_inbox(launch.value(TokenRows::new(input, logits)).ptr(positions).ptr(self.outboxes), 0));
        // The experts read their input and its positions ahead of their wait.
        queue.keep_next_in_order();
        (input, Router { logits, positions, ..own_router.clone() })
    }

    /// Returns the `partial` sums of the tokens that [`Self::receive`] gave with `router`. This rank's rows of `output`
    /// get those of all ranks, and their rows of `shared`.
    pub(crate) fn combine(
        &self,
        queue: &mut Queue,
        router: &Router,
        partial: PartialSum,
        shared: Option<Rows>,
        output: Rows,
    ) {
        let CommShape { rank, hidden_size: width, .. } = self.group.shape;
        let nccl_width = if self.group.peers.is_some() { 0 } else { width };
        let outbox = queue.scratch::<u16>(rank.count * self.piece.most_rows * nccl_width);
        let nccl_values = self.piece.longest() * nccl_width;
        let reduced = outbox.add::<u16>(rank.index * nccl_values);

        let threads = row_threads(width, COMBINE_SENDER_THREADS);
        let send = self.kernel(COMBINE_KERNEL).with("THREADS", threads);
        let send = send.with("TERMS", partial.terms).flag("INT8_TERMS", partial.is_int8);
        let launch = send.launch([self.piece.total(), 1, 1], threads).value(partial.rows.strided());
        queue.push(
            self.with_inbox(launch.ptr(partial.places.unwrap_or(Ptr::NULL)).ptr(router.positions).ptr(outbox), 1),
        );
        if self.group.peers.is_none() {
            queue.follow_with(Collective::SumAndScatterBf16 { all: outbox, count: nccl_values, own: reduced });
        }
        let blocks = self.waiting_blocks(queue, self.piece.rows_of(rank.index).len());
        let threads = row_threads(width, COMBINE_RECEIVER_THREADS);
        let receive = self.kernel("comm/combine_receive.cu").with("THREADS", threads);
        let launch = receive.launch([blocks, 1, 1], threads).ptr(self.holders).ptr(reduced);
        let launch = launch.value(shared.map_or(StridedRows::zeroed(), Rows::strided)).value(output.strided());
        queue.push(self.with_inbox(launch, 1));
    }

    fn waiting_blocks(&self, queue: &Queue, rows: usize) -> usize {
        rows.clamp(1, self.group.problem().waiting_blocks(queue.card))
    }

    fn kernel(&self, file: &'static str) -> Kernel {
        let CommShape { rank, hidden_size, .. } = self.group.shape;
        Kernel::new(file).with("RANKS", rank.count).flag("PEERS", self.group.peers.is_some()).with("WIDTH", hidden_size)
    }

    fn token_kernel(&self, file: &'static str, threads: usize) -> Kernel {
        self.kernel(file).flag("FP8", self.is_fp8).with("THREADS", threads)
    }

    /// Adds the arguments that every kernel here ends with.
    fn with_inbox(&self, launch: Launch, inbox: usize) -> Launch {
        let peers = self.group.peers.map_or(PeerBuffers::default(), |peers| self.group.inboxes(peers, inbox));
        launch.value(self.piece.argument(self.group.shape.rank.index)).value(peers)
    }
}
