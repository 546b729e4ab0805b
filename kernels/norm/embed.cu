// The vocabulary-parallel embedding: copies each token's row of the table, or zeros where another rank holds it. A
// block takes a token.
// Constant: WIDTH.
#include "common/pdl.cuh"

static_assert(WIDTH % 8 == 0);

extern "C" __global__ void embed(const bf16* table, int first_id, int rows, const int* ids, bf16* out, int out_stride) {
  pdl_launch_dependents();
  pdl_wait();
  const int row = ids[blockIdx.x] - first_id;
  for (int column = 8 * threadIdx.x; column < WIDTH; column += 8 * blockDim.x) {
    const uint4 values =
        row >= 0 && row < rows ? *(const uint4*)(table + i64(row) * WIDTH + column) : uint4{0, 0, 0, 0};
    *(uint4*)(out + i64(blockIdx.x) * out_stride + column) = values;
  }
}
