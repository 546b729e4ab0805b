// Stores what each draw of the draft layer chose as its slot's next draft. A thread takes a draw.
#include "common/pdl.cuh"
#include "sampling/sample.cuh"
#include "step/slot.cuh"

extern "C" __global__ void keep_drafts(const SampleParams* draws, int count, const u64* winners, Slot* slots) {
  pdl_launch_dependents();
  pdl_wait();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count || draws[index].slot < 0) return;
  slots[draws[index].slot].tokens[draws[index].depth + 1] = max(winning_token(winners[index]), 0);
}
