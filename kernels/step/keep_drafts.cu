// Stores each token that the MTP layer sampled as its slot's next draft, and in `reported`, which is in the host's
// memory. A thread takes a sample.
#include "common/pdl.cuh"
#include "sampling/sample.cuh"
#include "step/slot.cuh"

extern "C" __global__ void keep_drafts(const SampleParams* samples, int count, const u64* winners, Slot* slots,
                                       int* reported) {
  pdl_launch_dependents();
  pdl_wait();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count || samples[index].slot < 0) return;
  const int token = max(winning_token(winners[index]), 0);
  slots[samples[index].slot].tokens[samples[index].depth + 1] = token;
  reported[index] = token;
}
