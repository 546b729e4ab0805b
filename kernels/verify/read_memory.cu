// Reads memory and does nothing else, which gives the floor of every other kernel. Constant: BLOCK_BYTES.
#include "common/memory.cuh"

constexpr int THREADS = 256, BLOCK_CHUNKS = BLOCK_BYTES / 16;

extern "C" __global__ void __launch_bounds__(THREADS) read_memory(const uint4* data, u32* sink) {
  __shared__ uint4 landed[BLOCK_CHUNKS];
  const uint4* ours = data + i64(blockIdx.x) * BLOCK_CHUNKS;
#pragma unroll
  for (int i = threadIdx.x; i < BLOCK_CHUNKS; i += THREADS) copy_async(shared_address(landed + i), ours + i);
  commit_copies();
  wait_for_copies<0>();
  if (blockIdx.x == 0 && threadIdx.x == 0) *sink = landed[0].x;
}
