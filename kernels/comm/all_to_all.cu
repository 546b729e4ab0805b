// Each rank gets `width` places of each row from every rank, side by side: `out` is [row, rank, width]. A row of `from`
// has a part for each rank or, if `parts` is one, a single part for all, which makes this an all-gather. Places count
// 16 bytes. With SENDS they travel through the inboxes, and the whole grid must be resident. Without, NCCL has already
// put every rank's rows in `from`, rank after rank. Constants: RANKS, SENDS, SHARES_CARD.
#include "common/pdl.cuh"
#include "comm/inbox.cuh"

extern "C" __global__ void all_to_all(const uint4* from, int rows, int parts, int width, int rank, uint4* out,
                                      const __grid_constant__ PeerBuffers peers) {
  constexpr int IN_FLIGHT = 4;
  if (!SHARES_CARD) pdl_launch_dependents();
  pdl_wait();
  const int start = blockIdx.x * blockDim.x + threadIdx.x;
  const int step = gridDim.x * blockDim.x;
  const int places = rows * RANKS * width;
  if constexpr (SENDS) {
    for (int i = start; i < places; i += step) {
      const int row = i / (RANKS * width), to = (rank + 1 + i / width) % RANKS, column = i % width;
      peers.send(to, (row * RANKS + rank) * width + column, from[(row * parts + to % parts) * width + column]);
    }
    for (int first = start; first < places; first += IN_FLIGHT * step) {
      const auto place = [&](int i) { return first + i * step < places ? first + i * step : -1; };
      uint4 values[IN_FLIGHT];
      peers.receive(values, place);
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        if (place(i) >= 0) out[place(i)] = values[i];
      }
    }
  } else {
    for (int i = start; i < places; i += step) {
      const int row = i / (RANKS * width), sender = i / width % RANKS;
      out[i] = from[((i64(sender) * rows + row) * parts + rank % parts) * width + i % width];
    }
  }
}
