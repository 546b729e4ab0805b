// GQA's KV cache append for the prefill rows: applies RoPE to the keys, and stores them and the values.
// Constants: those of `gqa.cuh`.
// A block takes a row, and its threads a piece each.
#include "attention/gqa.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void gqa_store_kv(BatchParams batch, StridedRows keys, StridedRows values, u8* cache,
                                        KvScales kv_scales) {
  pdl_launch_dependents();
  const int row = batch.decodes + blockIdx.x;
  const int cache_row = batch.cache_rows[row];
  const int token = cache_row % PAGE_TOKENS;
  const int end = end_of_clearing(batch, row, batch.decodes + gridDim.x);
  const int thread = blockIdx.y * blockDim.x + threadIdx.x;
  const int kv_head = min(thread / (2 * HEAD_PIECES), KV_HEADS - 1);
  u8* planes = head_planes(cache, cache_row / PAGE_TOKENS, kv_head);
  NewPiece fresh(thread);
  pdl_wait();
  fresh.load(batch, keys, values, row, kv_head);
  const CachedPiece piece = fresh.as_stored(kv_scales);
  if (thread >= KV_HEADS * 2 * HEAD_PIECES || cache_row < 0) return;
  store_cached(planes, fresh.offset(token), piece);
  for (int later = token + 1; later < end; ++later) store_cached(planes, fresh.offset(later), {});
}
