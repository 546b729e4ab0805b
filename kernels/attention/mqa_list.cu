// Lists the rows of KV that each of DeepSeek-V4's tokens attends to: its window of RECENT tokens and then, unless RATIO
// is zero, all its entries. Constants: RECENT, RATIO. A block takes a row of `lists` [row, stride].
#include "attention/batch.cuh"
#include "attention/paged_plane.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void mqa_list(BatchParams batch, PagedPlane window, PagedPlane entries, int* lists, int stride) {
  pdl_launch_dependents();
  const int row = blockIdx.x;
  const int slot = batch.slots[row];
  const int context = batch.positions[row] + 1;
  const int recent = min(context, RECENT);
  int* list = lists + i64(row) * stride;
  pdl_wait();
  for (int i = threadIdx.x; i < recent; i += blockDim.x) list[i] = window.row<1>(slot, context - recent + i);
  if constexpr (RATIO > 0) {
    constexpr int TOKENS = greater(RATIO, 1);
    for (int i = threadIdx.x; i < context / TOKENS; i += blockDim.x) list[recent + i] = entries.row<TOKENS>(slot, i);
  }
}
