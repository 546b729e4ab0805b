// Gives each rank the whole vocabulary's logits for the rows that `rows_of` gives it, from each rank's `share` of it;
// the last share may be shorter. Those rows are all, if `is_all`. With SENDS the shares travel through the inboxes, and
// the whole grid must be resident. Without, NCCL has already put them all in `parts`, rank after rank. Constants:
// RANKS, SENDS, SHARES_CARD.
#include "common/pdl.cuh"
#include "comm/shares.cuh"

// A part is rows of `share` logits, each padded to a multiple of four. `out` starts with the first row of this piece.
extern "C" __global__ void all_gather_logits(const uint4* parts, int share, float* out, int out_stride, int vocabulary,
                                             int is_all, const __grid_constant__ Shares rows_of,
                                             const __grid_constant__ PeerBuffers peers) {
  if (!SHARES_CARD) pdl_launch_dependents();
  pdl_wait();
  const int row_places = ceil_div(share, 4);
  const int part_places = rows_of.count * row_places;
  const int start = blockIdx.x * blockDim.x + threadIdx.x;
  const int step = gridDim.x * blockDim.x;
  if constexpr (SENDS) {
    for (int i = start; i < RANKS * part_places; i += step) {
      const int to = (peers.rank + 1 + i / part_places) % RANKS;
      const int row = max(rows_of.row(is_all ? 0 : to, i % part_places / row_places), 0);
      peers.send(to, peers.rank * part_places + i % part_places, parts[row * row_places + i % row_places]);
    }
  }
  for (int i = start; i < RANKS * part_places; i += step) {
    uint4 quad[1];
    if constexpr (SENDS) {
      peers.receive(quad, [&](int) { return i; });
    } else {
      quad[0] = parts[i];
    }
    const int row = i % part_places / row_places;
    const int column = i % row_places * 4;
    const int token = i / part_places * share + column;
    const u32 words[] = {quad[0].x, quad[0].y, quad[0].z, quad[0].w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (column + j < share && token + j < vocabulary)
        out[i64(row) * out_stride + token + j] = __uint_as_float(words[j]);
    }
  }
}
