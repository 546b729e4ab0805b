// Moves each sampling sequence on by its new token, and by one more for each draft that equals what was sampled in its
// place. Every draw has its own position's noise, so drafts never change the output. A thread takes a sequence.
#include "common/pdl.cuh"
#include "sampling/sample.cuh"
#include "step/slot.cuh"

constexpr int REJECTED = -2;

// A sequence's consecutive draws, and the rows of the batch that they come from.
struct SampledSequence {
  int first_row;
  int first_draw;
  int draws;
};

// `sampled` [draws] is the host's. `next_ids` [tokens] and `last_rows` [turns] lead on to the draft layer.
extern "C" __global__ void accept_tokens(const SampledSequence* sequences, int sequence_count, const SampleParams* draws, const u64* winners,
                                         Slot* slots, Adjustment* adjustments, int adjustment_stride, int* sampled,
                                         int* next_ids, int* last_rows) {
  pdl_launch_dependents();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= sequence_count) return;
  const SampledSequence turn = sequences[index];
  const SampleParams first = draws[turn.first_draw];
  pdl_wait();
  if (first.slot < 0) {
    last_rows[index] = turn.first_row;
    return;
  }

  Slot& slot = slots[first.slot];
  int accepted = 0;
  bool accepting = true;
  for (int depth = 0; depth < turn.draws; ++depth) {
    const int outcome = winning_token(winners[turn.first_draw + depth]), token = max(outcome, 0);
    sampled[turn.first_draw + depth] = accepting ? outcome : REJECTED;
    next_ids[turn.first_row + depth] = token;
    if (!accepting) continue;
    if (first.adjusted) ++adjustments[i64(first.slot) * adjustment_stride + token].marks;
    slot.tokens[0] = token;
    ++accepted;
    accepting = !first.masked && depth + 1 < turn.draws && outcome == slot.tokens[depth + 1];
  }
  slot.position += accepted;
  last_rows[index] = turn.first_row + accepted - 1;
}
