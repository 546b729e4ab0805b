// Norms the chunks' latents, rotates their keys, and writes both to the cache. A warp takes a row.
#include "attention/mla.cuh"

extern "C" __global__ void mla_store_kv(Step step, NewLatents latents, u8* cache, int rows) {
  pdl_launch_dependents();
  const int row = step.decodes + blockIdx.x * (blockDim.x / 32) + warp_id();
  if (row < rows) store_latent_row(step, latents, cache, row, end_of_clearing(step, row, rows));
}
