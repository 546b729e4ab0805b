// Per-token-group (1 x 128) FP8 quantisation: bf16 rows to E4M3 [tokens, width], with f32 scales [width / 128,
// scale_stride]. Sixteen lanes share a scale.
#pragma once
#include "common/pdl.cuh"
#include "common/warp.cuh"
#include "gemm/ue8m0.cuh"

template <bool UE8M0>
INLINE void quantise_rows(const bf16* rows, int stride, int width, e4m3* values, float* scales, int scale_stride) {
  pdl_launch_dependents();
  const int token = blockIdx.x;
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  pdl_wait();
  float v[8] = {};
  if (column < width) unpack(*reinterpret_cast<const uint4*>(rows + i64(token) * stride + column), v);
  float amax = 0.0f;
#pragma unroll
  for (float value : v) amax = fmaxf(amax, fabsf(value));
  amax = warp_max<SCALE_BLOCK / 8>(amax);
  const float scale = UE8M0 ? ue8m0_activation_scale(amax) : activation_scale(amax);
  if (column >= width) return;
#pragma unroll
  for (float& value : v) value /= scale;
  *reinterpret_cast<uint2*>(values + i64(token) * width + column) = {pack_e4m3(v[0], v[1], v[2], v[3]),
                                                                     pack_e4m3(v[4], v[5], v[6], v[7])};
  if (column % SCALE_BLOCK == 0) scales[column / SCALE_BLOCK * scale_stride + token] = scale;
}
