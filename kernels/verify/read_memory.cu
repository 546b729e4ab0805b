// Reads memory and does nothing else, which measures the bandwidth that bounds every other kernel.
// Constant: BLOCK_BYTES.
#include "common/memory.cuh"

constexpr int THREADS = 256;
constexpr int BLOCK_CHUNKS = BLOCK_BYTES / 16;

extern "C" __global__ void __launch_bounds__(THREADS) read_memory(const uint4* data, u32* sink) {
  __shared__ uint4 landed[BLOCK_CHUNKS];
  const uint4* ours = data + i64(blockIdx.x) * BLOCK_CHUNKS;
#pragma unroll
  for (int i = threadIdx.x; i < BLOCK_CHUNKS; i += THREADS) cp_async(shared_address(landed + i), ours + i);
  cp_async_commit();
  cp_async_wait<0>();
  if (blockIdx.x == 0 && threadIdx.x == 0) *sink = landed[0].x;
}
