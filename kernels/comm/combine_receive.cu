// The second half of an MoE combine: for each of this rank's tokens, adds the sums of its `holders` in rank order, and
// then its row of `shared`, if that is given. NCCL has added the ranks' sums already, into `reduced`.
// Constants: those of `combine.cuh`.
//
// No later kernel starts early, since a peer may be later than that kernel's own waits allow.
#include "comm/combine.cuh"

// The whole block waits for a row's sums. Gives whether any never came.
INLINE bool await_sums(const PeerBuffers& peers, int row, u32 senders) {
  uint4 notice[1] = {};
  const int sender = threadIdx.x;
  if (sender < RANKS)
    peers.receive<true>(notice, [&](int) { return senders >> sender & 1 ? notice_place(row, sender) : -1; });
  return __syncthreads_or(notice[0].x == EMPTY);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    combine_receive(const u32* holders, const uint4* reduced, StridedRows shared, StridedRows out,
                    const __grid_constant__ Piece piece, const __grid_constant__ PeerBuffers peers) {
  constexpr int PARTS = PEERS ? RANKS : 1;
  const uint4* const from = PEERS ? peers.inboxes[peers.rank] : reduced;
  // The dispatch has ended, since nothing overlaps its second half.
  const auto senders_of = [&](int row) { return PEERS && row < piece.own_rows() ? holders[row] : 1; };
  u32 senders = senders_of(blockIdx.x);
  pdl_wait();
  for (int row = blockIdx.x; row < piece.own_rows(); row += gridDim.x, senders = senders_of(row)) {
    const int token = piece.first_own + row;
    uint4 of_shared[CHUNKS];
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) of_shared[chunk] = shared.load<true>(shared.start ? token : -1, chunk);
    const bool is_spoilt = PEERS && await_sums(peers, row, senders);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      uint4 parts[PARTS];
#pragma unroll
      for (int rank = 0; rank < PARTS; ++rank) {
        const bool is_there = senders >> rank & 1 && column(chunk) < WIDTH;
        parts[rank] = load_or_zero<true>(from + sum_place(row * PARTS + rank, chunk), is_there);
      }
      float sums[8] = {};
#pragma unroll
      for (uint4 part : parts) add_scaled(sums, 1.0f, part);
      add_scaled(sums, 1.0f, of_shared[chunk]);
      if (column(chunk) < WIDTH) out.at(token, chunk) = is_spoilt ? uint4{EMPTY, EMPTY, EMPTY, EMPTY} : pack(sums);
    }
  }
  await_greetings(peers);
}
