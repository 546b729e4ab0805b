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
/// A thread loads its chunks in turn, so it gets as few as can be.
const COMBINE_RECEIVER_THREADS: usize = 1024;
const RECEIVER_THREADS: usize = 256;
const BODY_ALIGNMENT: usize = 256;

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

/// What one token's notice and body take; see `kernels/comm/dispatch.cuh`.
fn token_bytes(width: usize, experts: usize, is_fp8: bool) -> [usize; 2] {
    let (scales, values) = if is_fp8 { (width / SCALE_BLOCK, width) } else { (0, width * size_of::<u16>()) };
    [(1 + scales.div_ceil(4)) * PLACE_BYTES, experts.next_multiple_of(4) * size_of::<f32>() + values]
}

impl CommShape {
    /// Room for a greeting and a whole piece from every rank.
    pub(super) fn dispatch_inbox_bytes(&self, experts: usize) -> usize {
        let [_, body] = token_bytes(self.hidden_size, experts, false);
        self.bodies_start() + self.rank.count * PIECE_ROWS * body
    }

    /// Greetings and notices come first, and only they are ever emptied.
    fn bodies_start(&self) -> usize {
        let [notice, _] = token_bytes(self.hidden_size, 0, true);
        (self.rank.count * (PLACE_BYTES + PIECE_ROWS * notice)).next_multiple_of(BODY_ALIGNMENT)
    }
}

/// A piece whose tokens this rank has sent. Its memory lasts as long as the scope in which it was made.
pub(crate) struct Dispatch<'a> {
    group: RankGroup,
    piece: &'a Piece,
    experts: usize,
    /// All ranks' tokens, once they have been received.
    gathered: (Input, Logits),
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
        let experts = router.routing.experts;
        assert_eq!(router.logits.stride, experts.next_multiple_of(4), "logits travel as whole rows");
        let packed_bytes = token_bytes(own.rows.width, experts, own.fp8.is_some()).into_iter().sum();
        let nccl_token_bytes = if self.peers.is_some() { 0 } else { packed_bytes };
        let outboxes = queue.scratch::<u8>(rank.count * piece.most_rows * nccl_token_bytes);
        let nccl_bytes = piece.longest() * nccl_token_bytes;
        let outbox = outboxes.add_bytes(rank.index * nccl_bytes);
        let gathered = self.gathered_rows(queue, piece.total(), own, router.logits.stride);
        let dispatch =
            Dispatch { group: self, piece, experts, gathered, holders: queue.scratch::<u32>(rows), outboxes };

        let kernel = router.specialise(dispatch.token_kernel(DISPATCH_KERNEL, SENDER_THREADS));
        let launch = kernel.launch([rows.max(1), 1, 1], SENDER_THREADS).value(router.argument());
        let launch = launch.value(TokenRows::new(own, router.logits)).value(TokenRows::new(gathered.0, gathered.1));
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

    /// Room for `tokens` rows like `own`, and their logits. Peers write it in this rank's inbox, and do so again only
    /// after the combine, which follows the experts.
    fn gathered_rows(&self, queue: &mut Queue, tokens: usize, own: Input, logits_stride: usize) -> (Input, Logits) {
        let width = own.rows.width;
        let value_bytes = own.fp8.map_or(tokens * width * size_of::<u16>(), |_| Fp8Rows::bytes(tokens, width));
        let start = match self.peers {
            Some(peers) => peers.inboxes[self.shape.rank.index].add_bytes(self.shape.bodies_start()),
            None => queue.scratch::<u8>(value_bytes + tokens * logits_stride * size_of::<f32>()),
        };
        let fp8 = own.fp8.map(|own| Fp8Rows { is_ue8m0: own.is_ue8m0, ..Fp8Rows::at(start, tokens, width) });
        let logits = Logits { start: start.add_bytes(value_bytes), stride: logits_stride };
        (Input { tokens, rows: Rows::packed(start, width), fp8 }, logits)
    }
}

impl Dispatch<'_> {
    /// Waits for all ranks' tokens, and gives them as the input and router of this rank's experts.
    pub(crate) fn receive(&self, queue: &mut Queue, own_router: &Router) -> (Input, Router) {
        let (input, logits) = self.gathered;
        let positions = queue.scratch::<i32>(input.tokens);
        let kernel = self.token_kernel("comm/dispatch_receive.cu", RECEIVER_THREADS).with("EXPERTS", self.experts);
        let blocks = self.waiting_blocks(queue, input.tokens.div_ceil(RECEIVER_THREADS / 32));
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

        let sums_start = self.group.peers.map_or(0, |_| self.group.shape.bodies_start() / PLACE_BYTES);
        let kernel = |file| self.kernel(file).with("SUMS_START", sums_start);

        let threads = row_threads(width, COMBINE_SENDER_THREADS);
        let send = kernel(COMBINE_KERNEL).with("THREADS", threads);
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
        let receive = kernel("comm/combine_receive.cu").with("THREADS", threads);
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
        self.kernel(file).flag("FP8", self.gathered.0.fp8.is_some()).with("THREADS", threads)
    }

    /// Adds the arguments that every kernel here ends with.
    fn with_inbox(&self, launch: Launch, inbox: usize) -> Launch {
        let peers = self.group.peers.map_or(PeerBuffers::default(), |peers| self.group.inboxes(peers, inbox));
        launch.value(self.piece.argument(self.group.shape.rank.index)).value(peers)
    }
}
