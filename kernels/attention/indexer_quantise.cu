// Copies the first `count` of one sequence's keys out of the indexer's cache as INT8, for a prefill chunk's scores. The
// last key also fills the rest of its block's rows. A quad takes a key. Constant: RATIO.
#include "attention/indexer_int8.cuh"
#include "attention/paged_plane.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void indexer_quantise(const u8* cache, PagedPlane keys_at, int slot, int count, u8* tiles,
                                            float* scales) {
  constexpr int PAGE_KEYS = PAGE_TOKENS / RATIO;
  pdl_launch_dependents();
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 4, key = min(row, count - 1);
  const u8* page = cache + i64(keys_at.start(slot, key / PAGE_KEYS * PAGE_TOKENS)) * KIB;
  pdl_wait();
  uint4 pieces[INDEX_HEAD_DIM / RUN];
#pragma unroll
  for (int run = 0; run < INDEX_HEAD_DIM / RUN; ++run) {
    const u32 offset = piece_offset<INDEX_HEAD_DIM>(key % PAGE_KEYS, 4 * run + lane_id() % 4);
    pieces[run] = *reinterpret_cast<const uint4*>(page + offset);
  }
  const float scale = store_int8(tiles, row, pieces);
  if (lane_id() % 4 == 0) scales[row] = scale;
}
