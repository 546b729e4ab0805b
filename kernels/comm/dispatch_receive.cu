// The second half of an MoE dispatch: waits for every token's notice, and completes the gathered rows from it, or from
// what NCCL has put in `outboxes`. A token that was not sent here gets the position of padding. A warp takes a token.
// Constants: those of `dispatch.cuh`.
//
// No later kernel starts early, since a peer may be later than that kernel's own waits allow.
#include "comm/dispatch.cuh"

constexpr int WARPS = THREADS / 32;

extern "C" __global__ void __launch_bounds__(THREADS)
    dispatch_receive(TokenRows gathered, int* positions, const uint4* outboxes, const __grid_constant__ Piece piece,
                     const __grid_constant__ PeerBuffers peers) {
  pdl_wait();
  for (int row = blockIdx.x * WARPS + warp_id(); row < piece.total(); row += gridDim.x * WARPS) {
    const int owner = piece.owner_of(row);
    const int place = notice_place(piece, owner, row - piece.starts[owner]);
    uint4 notice[LANE_PLACES];
    if constexpr (PEERS) {
      peers.receive<true>(notice, [&](int turn) { return notice_index(turn) < 0 ? -1 : place + notice_index(turn); });
    } else {
#pragma unroll
      for (int turn = 0; turn < LANE_PLACES; ++turn) notice[turn] = outboxes[place + max(notice_index(turn), 0)];
    }
    const bool is_held = __shfl_sync(ALL_LANES, notice[0].x, 0) >> (PEERS ? piece.rank : 0) & 1;
    if (lane_id() == 0) positions[row] = is_held ? 0 : -1;
    if (!is_held) continue;
#pragma unroll
    for (int turn = 0; turn < LANE_PLACES; ++turn) gathered.store_scales(row, notice_index(turn), notice[turn]);
    if constexpr (!PEERS) {
      constexpr int LOADS = 8;
      for (int first = lane_id(); first < BODY_PLACES; first += 32 * LOADS) {
        uint4 body[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i)
          body[i] = outboxes[place + NOTICE_PLACES + min(first + 32 * i, BODY_PLACES - 1)];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
          if (first + 32 * i < BODY_PLACES) *gathered.body(row, first + 32 * i) = body[i];
        }
      }
    }
  }
  await_greetings(peers);
}
