// Copies pages of the KV cache. Grid: a block for each copy and layer.
#include "common/pdl.cuh"

struct LayerPages {
  uint4* start;
  i64 page_size;  // in 16 bytes
};

struct PageDuplicate {
  u32 from, to;
};

extern "C" __global__ void copy_pages(const LayerPages* layers, const PageDuplicate* duplicates) {
  pdl_launch_dependents();
  pdl_wait();
  const auto [start, page_size] = layers[blockIdx.y];
  const auto [from, to] = duplicates[blockIdx.x];
  for (int i = threadIdx.x; i < page_size; i += blockDim.x) start[to * page_size + i] = start[from * page_size + i];
}
