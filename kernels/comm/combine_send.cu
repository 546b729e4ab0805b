// The first half of an MoE combine: adds up the outputs of this rank's experts for each token that it was sent, rounds
// them to bf16, and sends them to the token's owner. For NCCL's reduce-scatter it puts them in `outbox`, with zeros for
// padding. A block takes a gathered row. It never waits for a peer.
// Constants: those of `combine.cuh` and `terms.cuh`.
#include "comm/combine.cuh"
#include "norm/terms.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    combine_send(StridedRows terms, const int* places, const int* positions, uint4* outbox,
                 const __grid_constant__ Piece piece, const __grid_constant__ PeerBuffers peers) {
  pdl_launch_dependents();
  const bool was_sent = positions[blockIdx.x] >= 0;
  pdl_wait();
  greet_peers(peers);
  if (PEERS && !was_sent) return;

  const int owner = piece.owner_of(blockIdx.x);
  const int row = blockIdx.x - piece.starts[owner];
  const Terms added(terms, places, blockIdx.x);
  uint4* const to = PEERS ? peers.inboxes[owner] : outbox;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    float sums[8] = {};
    if (was_sent) added.add_to(sums, chunk, 1.0f);
    const int place = sum_place(PEERS ? row * RANKS + piece.rank : owner * piece.longest + row, chunk);
    if (column(chunk) < WIDTH) to[place] = pack(sums);
  }
  if constexpr (PEERS) {
    __syncthreads();
    if (threadIdx.x == 0) peers.release_bulk(), peers.send(owner, notice_place(row, piece.rank), {0, 0, 0, 0});
  }
}
