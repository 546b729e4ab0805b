// MLA's KV cache append for the prefill rows: the latent after RMSNorm, and the key after RoPE. A warp takes a row.
#include "attention/mla.cuh"

extern "C" __global__ void mla_store_kv(BatchParams batch, MlaAppendParams latents, u8* cache, int rows) {
  pdl_launch_dependents();
  const int row = batch.decodes + blockIdx.x * (blockDim.x / 32) + warp_id();
  if (row < rows) store_latent_row(batch, latents, cache, row, end_of_clearing(batch, row, rows));
}
