// Norms the chunks' latents, rotates their keys, and writes both to the cache. A warp takes a row.
#include "attention/latent.cuh"

extern "C" __global__ void store_latent(Step step, NewLatents latents, u8* cache, int rows) {
  let_next_start();
  const int row = step.decodes + blockIdx.x * (blockDim.x / 32) + warp_id();
  if (row < rows) store_latent_row(step, latents, cache, row, end_of_clearing(step, row, rows));
}
