// Per-token FP8 quantisation: bf16 rows to E4M3 [tokens, width], with one f32 scale a row, which can be applied after
// the GEMM.
// Constant: THREADS.
#include "common/formats.cuh"
#include "common/pdl.cuh"
#include "common/warp.cuh"

extern "C" __global__ void quantise_whole_rows(const bf16* rows, int stride, int width, e4m3* values, float* scales) {
  __shared__ float amaxes[THREADS / 32];
  pdl_launch_dependents();
  const int token = blockIdx.x;
  const uint4* row = reinterpret_cast<const uint4*>(rows + i64(token) * stride);
  pdl_wait();
  float v[8];
  float amax = 0.0f;
  for (int chunk = threadIdx.x; chunk < width / 8; chunk += THREADS) {
    unpack(row[chunk], v);
#pragma unroll
    for (float value : v) amax = fmaxf(amax, fabsf(value));
  }
  amax = warp_max(amax);
  if (lane_id() == 0) amaxes[threadIdx.x / 32] = amax;
  __syncthreads();
  const float scale = activation_scale(warp_max(amaxes[lane_id() % (THREADS / 32)]));
  if (threadIdx.x == 0) scales[token] = scale;
  uint2* rounded = reinterpret_cast<uint2*>(values + i64(token) * width);
  for (int chunk = threadIdx.x; chunk < width / 8; chunk += THREADS) {
    unpack(row[chunk], v);
#pragma unroll
    for (float& value : v) value /= scale;
    rounded[chunk] = {pack_e4m3(v[0], v[1], v[2], v[3]), pack_e4m3(v[4], v[5], v[6], v[7])};
  }
}
