// The epilogue of a cuBLASLt GEMM, for what it cannot fuse on every card: per-token and per-channel scales if SCALED,
// and the GLU of the result's two halves if GATED. `width` is the output's.
#include "common/pdl.cuh"
#include "gemm/glu.cuh"

INLINE void read_eight(const bf16* row, int column, const float* token_scale, const float* row_scales, float (&v)[8]) {
  unpack(*reinterpret_cast<const uint4*>(row + column), v);
  if constexpr (SCALED) {
    const float4* scales = reinterpret_cast<const float4*>(row_scales + column);
    const float4 low = scales[0], high = scales[1];
    const float of_rows[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    const float of_token = *token_scale;
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] *= of_token * of_rows[i];
  }
}

extern "C" __global__ void finish(const bf16* result, const float* token_scales, const float* row_scales, bf16* output,
                                  int stride, int width) {
  pdl_launch_dependents();
  const int token = blockIdx.x;
  const int column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  pdl_wait();
  if (column >= width) return;
  const bf16* row = result + i64(token) * (GATED ? 2 * width : width);
  float v[8];
  read_eight(row, column, token_scales + token, row_scales, v);
  if constexpr (GATED) {
    float up[8];
    read_eight(row, width + column, token_scales + token, row_scales, up);
#pragma unroll
    for (int i = 0; i < 8; ++i) v[i] = glu(v[i], up[i]);
  }
  *reinterpret_cast<uint4*>(output + i64(token) * stride + column) = pack(v);
}
