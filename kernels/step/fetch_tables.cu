// Copies a step's input tables from pinned host memory. A kernel does so sooner than a DMA copy would start.
#include "common/pdl.cuh"

extern "C" __global__ void fetch_tables(const uint4* from, uint4* to, int count) {
  pdl_launch_dependents();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) to[index] = from[index];
}
