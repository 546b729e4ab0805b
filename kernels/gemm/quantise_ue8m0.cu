// The FP8 quantisation of `gemm/quantise.cuh` whose scales are powers of two.
#include "gemm/quantise.cuh"

extern "C" __global__ void quantise_ue8m0(const bf16* rows, int stride, int width, e4m3* values, float* scales,
                                          int scale_stride) {
  quantise_rows<true>(rows, stride, width, values, scales, scale_stride);
}
