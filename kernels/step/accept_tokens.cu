// Commits the sampled tokens, and verifies the drafts: a sequence moves on by its new token, and by one more for each
// draft that equals what was sampled in its place. Every sample has its own position's noise, so drafts never change
// the output. It stops before a sample whose mask is missing, which may be the first. A thread takes a sequence.
#include "common/pdl.cuh"
#include "sampling/sample.cuh"
#include "step/slot.cuh"

constexpr int REJECTED = -2;

// A sequence's consecutive samples, and the rows of the batch that they come from.
struct SampledSequence {
  int first_row;
  int first_sample;
  int samples;
};

// `sampled` [samples] is in the host's memory. `next_ids` [tokens] and `last_rows` [sequences] feed the MTP layer.
extern "C" __global__ void accept_tokens(const SampledSequence* sequences, int sequence_count,
                                         const SampleParams* samples, const u64* winners, Slot* slots,
                                         Adjustment* adjustments, i64 adjustment_stride, Masks masks, int* sampled,
                                         int* next_ids, int* last_rows) {
  pdl_launch_dependents();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= sequence_count) return;
  const SampledSequence sequence = sequences[index];
  const SampleParams first = samples[sequence.first_sample];
  pdl_wait();
  if (first.slot < 0) {
    last_rows[index] = sequence.first_row;
    return;
  }

  Slot& slot = slots[first.slot];
  int accepted = 0;
  bool accepting = true;
  for (int depth = 0; depth < sequence.samples; ++depth) {
    const int outcome = winning_token(winners[sequence.first_sample + depth]);
    const int token = max(outcome, 0);
    accepting = accepting && !masks.is_missing(samples[sequence.first_sample + depth].mask);
    sampled[sequence.first_sample + depth] = accepting ? outcome : REJECTED;
    next_ids[sequence.first_row + depth] = token;
    if (!accepting) continue;
    if (first.adjusted) ++adjustments[first.slot * adjustment_stride + token].marks;
    slot.tokens[0] = token;
    ++accepted;
    accepting = depth + 1 < sequence.samples && outcome == slot.tokens[depth + 1];
  }
  slot.position += accepted;
  last_rows[index] = sequence.first_row + max(accepted - 1, 0);
}
