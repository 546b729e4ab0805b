// Copies a four-bit GEMM's input in the order of `code_order.cuh`. Blocks along y share a token (x), and a thread
// writes eight values.
#include "common/pdl.cuh"
#include "gemm/code_order.cuh"

extern "C" __global__ void to_code_order(const bf16* in, int in_stride, int width, bf16* out) {
  pdl_launch_dependents();
  pdl_wait();
  const int first = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (first >= width) return;
  const bf16* from = in + i64(blockIdx.x) * in_stride + column_at(first);
  const auto pair = [&](int place) { return from[column_at(place)] | u32(from[column_at(place + 1)]) << 16; };
  *reinterpret_cast<uint4*>(out + i64(blockIdx.x) * width + first) = {pair(0), pair(2), pair(4), pair(6)};
}
