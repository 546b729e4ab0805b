// Rotates the later rows' keys, and writes them and the values to the cache. Constants: KV_HEADS, HEAD_DIM.
// A block takes a row, and its threads a piece each.
#include "attention/gqa.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void gqa_store_kv(Step step, Rows keys, Rows values, u8* cache) {
  pdl_launch_dependents();
  const int row = step.decodes + blockIdx.x, cache_row = step.cache_rows[row], token = cache_row % PAGE_TOKENS;
  const int end = end_of_clearing(step, row, step.decodes + gridDim.x);
  const int thread = blockIdx.y * blockDim.x + threadIdx.x, kv_head = min(thread / (2 * HEAD_PIECES), KV_HEADS - 1);
  u8* planes = head_planes(cache, cache_row / PAGE_TOKENS, kv_head);
  NewPiece fresh(thread);
  pdl_wait();
  fresh.load(step, keys, values, row, kv_head);
  const uint4 piece = fresh.as_stored();
  if (thread >= KV_HEADS * 2 * HEAD_PIECES || cache_row < 0) return;
  store_cached(planes, fresh.offset(token), piece);
  for (int later = token + 1; later < end; ++later) store_cached(planes, fresh.offset(later), {});
}
