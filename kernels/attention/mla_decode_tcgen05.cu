// MLA decode of 64 queries to a block, on the sm_100 family's tcgen05. Constants: those of `mla_wide/kernel.cuh`.
#include "attention/mla_wide/tcgen05.cuh"
#include "attention/mla_wide/kernel.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mla_decode_tcgen05(BatchParams batch, SplitKvParams split_kv, const bf16* absorbed, const u8* cache, float scale,
                       float kv_scale) {
  run(batch, split_kv, absorbed, cache, scale, kv_scale);
}
