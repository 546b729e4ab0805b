// Copies each sorted row's token, FP8 values and scales, into that row. A warp takes a row.
#include "common/launch.cuh"
#include "common/warp.cuh"

extern "C" __global__ void gather(const int* tile_count, const int* pairs, int tile_tokens, int slots, int width,
                                  const uint4* values, const float* scales, int scale_stride, uint4* sorted_values,
                                  float* sorted_scales, int sorted_scale_stride) {
  let_next_start();
  const int row = blockIdx.x * (blockDim.x / 32) + warp_id(), chunks = width / 16;
  wait_for_inputs();
  if (row >= *tile_count * tile_tokens || pairs[row] < 0) return;
  const int token = pairs[row] / slots;
  for (int first = lane_id(); first < chunks; first += 8 * 32) {
    uint4 held[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + 32 * i < chunks) held[i] = values[i64(token) * chunks + first + 32 * i];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + 32 * i < chunks) sorted_values[i64(row) * chunks + first + 32 * i] = held[i];
    }
  }
  for (int i = lane_id(); i < width / 128; i += 32) {
    sorted_scales[i * sorted_scale_stride + row] = scales[i * scale_stride + token];
  }
}
