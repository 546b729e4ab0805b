// The first half of an MoE dispatch: sends each of this rank's tokens to the ranks that hold its experts, and notes
// those `holders` for the combine. For NCCL's all-gather it packs them all into `outbox`. A block takes a token, and
// there is one even if the rank has none. It never waits for a peer.
// Constants: those of `dispatch.cuh` and `topk.cuh`.
#include "comm/dispatch.cuh"
#include "moe/topk.cuh"

constexpr int THREAD_PLACES = ceil_div(BODY_PLACES, THREADS);

// A bit for each rank that needs the token, in every lane.
INLINE u32 find_holders(TopK& top_k, const float* logits) {
  if (top_k.position < 0) return 0;
  if (!PEERS) return 1;
  if (LOCAL_EXPERTS == EXPERTS) return (1u << RANKS % 32) - 1;
  const int expert = top_k.select(logits);
  return __reduce_or_sync(ALL_LANES, lane_id() < TOP_K ? 1u << expert / LOCAL_EXPERTS : 0);
}

// `gathered` is where this rank's own experts will read the piece.
extern "C" __global__ void __launch_bounds__(THREADS)
    dispatch_send(RouterParams router, TokenRows own, TokenRows gathered, u32* holders, uint4* outbox,
                  const __grid_constant__ Piece piece, const __grid_constant__ PeerBuffers peers) {
  __shared__ u32 token_holders;
  pdl_launch_dependents();
  const int row = blockIdx.x;
  if (row >= piece.own_rows()) return pdl_wait(), greet_peers(peers);
  const int token = piece.first_own + row;
  TopK top_k(router, token);
  pdl_wait();
  greet_peers(peers);

  const auto body_index = [](int turn) { return turn * THREADS + int(threadIdx.x); };
  uint4 body[THREAD_PLACES], notice[LANE_PLACES];
#pragma unroll
  for (int turn = 0; turn < THREAD_PLACES; ++turn)
    body[turn] = *own.body(token, min(body_index(turn), BODY_PLACES - 1));
  if (threadIdx.x < 32) {
#pragma unroll
    for (int turn = 0; turn < LANE_PLACES; ++turn) notice[turn] = own.load_scales(token, notice_index(turn));
    const u32 found = find_holders(top_k, router.logits_of(token));
    if (threadIdx.x == 0) notice[0].x = token_holders = holders[row] = found;
  }
  __syncthreads();

  // Each rank starts with its neighbour, so that they do not all send to one at once.
  const auto receiver = [&](int i) { return PEERS ? (piece.rank + 1 + i) % RANKS : 0; };
  const int place = notice_place(piece, PEERS ? piece.rank : 0, row);
  const u32 receivers = token_holders;
  for (int i = 0; i < (PEERS ? RANKS : 1); ++i) {
#pragma unroll
    for (int turn = 0; turn < THREAD_PLACES; ++turn) {
      const int index = body_index(turn);
      uint4* to = PEERS ? peers.at_rank(receiver(i), gathered.body(piece.starts[piece.rank] + row, index))
                        : outbox + place + NOTICE_PLACES + index;
      if (receivers >> receiver(i) & 1 && index < BODY_PLACES) *to = body[turn];
    }
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;
  if (PEERS) peers.release_bulk();
#pragma unroll
  for (int turn = 0; turn < LANE_PLACES; ++turn) {
    if (notice_index(turn) < 0) continue;
    if (!PEERS) outbox[place + notice_index(turn)] = notice[turn];
    for (int i = 0; PEERS && i < RANKS; ++i) peers.send(receiver(i), place + notice_index(turn), notice[turn]);
  }
}
