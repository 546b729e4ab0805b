// The second half of an MoE combine: for each of this rank's tokens, adds the sums of its `holders` in rank order, and
// then its row of `shared`, if that is given. NCCL has added the ranks' sums already, into `reduced`.
// Constants: those of `combine.cuh`.
//
// No later kernel starts early, since a peer may be later than that kernel's own waits allow.
#include "comm/combine.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    combine_receive(const u32* holders, const uint4* reduced, StridedRows shared, StridedRows out,
                    const __grid_constant__ Piece piece, const __grid_constant__ PeerBuffers peers) {
  pdl_wait();
  for (int row = blockIdx.x; row < piece.own_rows(); row += gridDim.x) {
    const int token = piece.first_own + row;
    const u32 senders = holders[row];
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const uint4 of_shared = shared.load(shared.start ? token : -1, chunk);
      uint4 parts[PEERS ? RANKS : 1];
      if constexpr (PEERS) {
        peers.receive(parts, [&](int rank) { return senders >> rank & 1 ? sum_place(row * RANKS + rank, chunk) : -1; });
      } else {
        parts[0] = reduced[max(sum_place(row, chunk), 0)];
      }
      float sums[8] = {};
#pragma unroll
      for (uint4 part : parts) add_scaled(sums, 1.0f, part);
      add_scaled(sums, 1.0f, of_shared);
      if (column(chunk) < WIDTH) out.at(token, chunk) = pack(sums);
    }
  }
  await_greetings(peers);
}
