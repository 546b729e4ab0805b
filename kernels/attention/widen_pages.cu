// Gathers pages of an FP8 KV cache as bf16, for the prefill kernels. `entries` lists the pages, as indices into the
// block tables. A block takes BLOCK_BYTES (y) of one page (x).
// Constants: THREADS, BLOCK_BYTES.
#include "attention/fp8_kv.cuh"
#include "attention/batch.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void widen_pages(BatchParams batch, const int* entries, const u8* cache, int page_bytes,
                                       u8* widened) {
  pdl_launch_dependents();
  const i64 page = batch.block_tables[entries[blockIdx.x]];
  pdl_wait();
  u8* to = widened + (i64(blockIdx.x) * gridDim.y + blockIdx.y) * 2 * BLOCK_BYTES;
  widen_together<2 * BLOCK_BYTES, THREADS>(to, cache + page * page_bytes + blockIdx.y * BLOCK_BYTES);
}
