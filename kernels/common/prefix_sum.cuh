// A block's prefix sum.
#pragma once
#include "common/warp.cuh"

// The sum of `value` over this thread and those before it, and over all. A second call needs other `partials`, or a
// barrier first.
template <int WARPS>
INLINE uint2 block_prefix_sum(u32 value, u32 (&partials)[WARPS]) {
#pragma unroll
  for (int offset = 1; offset < 32; offset *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, value, offset);
    if (lane_id() >= offset) value += earlier;
  }
  if (lane_id() == 31) partials[threadIdx.x / 32] = value;
  __syncthreads();
  const u32 partial = lane_id() < WARPS ? partials[lane_id()] : 0;
  const u32 before = __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? partial : 0);
  return {before + value, __reduce_add_sync(ALL_LANES, partial)};
}

template <int WARPS>
INLINE uint2 block_prefix_sum(u32 value) {
  __shared__ u32 partials[WARPS];
  return block_prefix_sum(value, partials);
}
