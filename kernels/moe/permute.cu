// The MoE permute: copies each token's FP8 values and scales into the sorted rows of its (token, expert) pairs. A warp
// takes a token.
#include "common/pdl.cuh"
#include "common/warp.cuh"

// Values go by token: going by sorted row would read each token from memory again, once the copies had pushed it out of
// L2.
INLINE void copy_values(const uint4* values, const int* places, int slots, int chunks, uint4* sorted) {
  constexpr int IN_FLIGHT = 8;
  for (int first = lane_id(); first < chunks; first += IN_FLIGHT * 32) {
    uint4 held[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (first + 32 * i < chunks) held[i] = values[first + 32 * i];
    }
    for (int slot = 0; slot < slots; ++slot) {
      const i64 row = places[slot];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        if (row >= 0 && first + 32 * i < chunks) sorted[row * chunks + first + 32 * i] = held[i];
      }
    }
  }
}

extern "C" __global__ void permute(const int* tile_count, const int* pairs, const int* places, int tile_tokens,
                                   int tokens, int slots, int width, const uint4* values, const float* scales,
                                   int scale_stride, uint4* sorted_values, float* sorted_scales,
                                   int sorted_scale_stride) {
  pdl_launch_dependents();
  const int warps = blockDim.x / 32;
  const int token = blockIdx.x * warps + warp_id();
  const int chunks = width / 16;
  pdl_wait();
  // Scales lie row beside row, so they go by sorted row.
  for (int row = blockIdx.x * 32 + lane_id(); row < *tile_count * tile_tokens; row += gridDim.x * 32) {
    const int pair = pairs[row];
    for (int i = warp_id(); pair >= 0 && i < width / 128; i += warps) {
      sorted_scales[i * sorted_scale_stride + row] = scales[i * scale_stride + pair / slots];
    }
  }
  if (token < tokens) copy_values(values + i64(token) * chunks, places + token * slots, slots, chunks, sorted_values);
}
