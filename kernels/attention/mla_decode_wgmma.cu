// MLA decode of 64 queries to a block, on Hopper's WGMMA. Constants: those of `mla_wide/kernel.cuh`.
#include "attention/mla_wide/wgmma.cuh"
#include "attention/mla_wide/kernel.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mla_decode_wgmma(BatchParams batch, SplitKvParams split_kv, const bf16* absorbed, const u8* cache, float scale,
                     float kv_scale) {
  run(batch, split_kv, absorbed, cache, scale, kv_scale);
}
