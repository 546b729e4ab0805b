// Warp and block reductions, in a fixed order.
#pragma once
#include "common/types.cuh"

constexpr u32 ALL_LANES = 0xffffffff;

INLINE int lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that every lane has the same value.
INLINE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// The sum over each aligned run of `LANES` lanes.
template <int LANES = 32>
INLINE float warp_sum(float value) {
#pragma unroll
  for (int offset = LANES / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
  return value;
}

template <int LANES = 32>
INLINE float warp_max(float value) {
#pragma unroll
  for (int offset = LANES / 2; offset > 0; offset /= 2) value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, offset));
  return value;
}

// Every thread gets the block's sum. A second call needs other `partials`, or a barrier first.
template <int WARPS>
INLINE float block_sum(float value, float (&partials)[WARPS]) {
  value = warp_sum(value);
  if (lane_id() == 0) partials[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(lane_id() < WARPS ? partials[lane_id()] : 0.0f);
}
