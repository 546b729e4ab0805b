// The first half of an MoE dispatch: sends each of this rank's tokens to the ranks that hold its experts, and notes
// those `holders` for the combine. For NCCL's all-gather it packs them all into `outbox`. A block takes a token, and
// there is one even if the rank has none. It never waits for a peer.
// Constants: those of `dispatch.cuh` and `topk.cuh`.
#include "comm/dispatch.cuh"
#include "moe/topk.cuh"

// A bit for each rank that needs the token, in every lane.
INLINE u32 find_holders(TopK& top_k, const float* logits) {
  if (top_k.position < 0) return 0;
  if (!PEERS) return 1;
  if (LOCAL_EXPERTS == EXPERTS) return (1u << RANKS % 32) - 1;
  const int expert = top_k.select(logits);
  return __reduce_or_sync(ALL_LANES, lane_id() < TOP_K ? 1u << expert / LOCAL_EXPERTS : 0);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    dispatch_send(RouterParams router, TokenRows own, u32* holders, uint4* outbox, const __grid_constant__ Piece piece,
                  const __grid_constant__ PeerBuffers peers) {
  __shared__ u32 token_holders;
  pdl_launch_dependents();
  const int row = blockIdx.x;
  if (row >= piece.own_rows()) return pdl_wait(), greet_peers(peers);
  const int token = piece.first_own + row;
  TopK top_k(router, token);
  pdl_wait();
  greet_peers(peers);

  uint4 body[THREAD_PLACES];
#pragma unroll
  for (int turn = 0; turn < THREAD_PLACES; ++turn) body[turn] = own.load(token, max(body_index(turn), 0));
  if (threadIdx.x < 32) {
    const u32 found = find_holders(top_k, router.logits_of(token));
    if (threadIdx.x == 0) token_holders = holders[row] = found;
  }
  __syncthreads();

  const u32 receivers = token_holders;
  const int header = header_place(piece, PEERS ? piece.rank : 0, row);
  for (int i = 1; i <= (PEERS ? RANKS : 1); ++i) {
    // Each rank starts with its neighbour, so that they do not all send to one at once.
    const int to = PEERS ? (piece.rank + i) % RANKS : 0;
    const auto send = [&](int place, uint4 v) {
      if constexpr (PEERS) {
        peers.send(to, place, v);
      } else {
        outbox[place] = v;
      }
    };
    if (threadIdx.x == 0) send(header, {receivers, 0, 0, 0});
#pragma unroll
    for (int turn = 0; turn < THREAD_PLACES; ++turn) {
      if (receivers >> to & 1 && body_index(turn) >= 0) send(header + 1 + body_index(turn), body[turn]);
    }
  }
}
