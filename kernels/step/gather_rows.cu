// A row gather: to[i] = from[rows[i]], or from[i] when there is no list. Sizes count 16 bytes. A block takes a row.
#include "common/pdl.cuh"

extern "C" __global__ void gather_rows(const uint4* from, int from_stride, const int* rows, uint4* to, int to_stride,
                                       int width) {
  pdl_launch_dependents();
  pdl_wait();
  from += i64(rows ? rows[blockIdx.x] : blockIdx.x) * from_stride;
  to += i64(blockIdx.x) * to_stride;
  for (int i = threadIdx.x; i < width; i += blockDim.x) to[i] = from[i];
}
