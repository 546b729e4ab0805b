// The FP8 quantisation of `gemm/quantise.cuh` whose scales fill E4M3.
#include "gemm/quantise.cuh"

extern "C" __global__ void quantise(const bf16* rows, int stride, int width, e4m3* values, float* scales,
                                    int scale_stride) {
  quantise_rows<false>(rows, stride, width, values, scales, scale_stride);
}
