// The logits processors: a row of logits after biases, penalties and the grammar's mask. Nothing is stored: each pass
// works the scores out as it reads.
#pragma once
#include "sampling/sample.cuh"
#include "sampling/logits.cuh"
#include "step/slot.cuh"

struct SlotTables {
  const Slot* slots;
  const Adjustment* adjustments;  // [slots, adjustment_stride]
  i64 adjustment_stride;
  Masks masks;
};

struct Scores {
  SampleParams params;
  const Adjustment* adjustments;
  const u32* mask;
  int position;            // of the token being sampled
  int drafts[MAX_DRAFTS];  // the drafts before it, which count as output; else -1

  // It reads the slot, so it must come after `pdl_wait`.
  INLINE Scores(const SampleParams& params, const SlotTables& tables)
      : params(params),
        adjustments(tables.adjustments + params.slot * tables.adjustment_stride),
        mask(tables.masks.at(max(params.mask, 0))) {
    const Slot& slot = tables.slots[params.slot];
    position = slot.position + params.depth + 1;
#pragma unroll
    for (int i = 0; i < MAX_DRAFTS; ++i) drafts[i] = i < params.depth ? slot.tokens[i + 1] : -1;
  }

  // Turns the logits of four tokens, from `first` on, into their scores.
  INLINE void apply(int first, float (&values)[4]) const {
    if (params.adjusted) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint4 two = *reinterpret_cast<const uint4*>(adjustments + first + i);
        values[i] = adjust(values[i], first + i, {__uint_as_float(two.x), two.y});
        values[i + 1] = adjust(values[i + 1], first + i + 1, {__uint_as_float(two.z), two.w});
      }
    }
    if (params.mask >= 0) {
      const u32 allowed = mask[first / 32] >> (first % 32);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = allowed >> i & 1 ? values[i] : -infinity();
    }
  }

 private:
  INLINE float adjust(float score, int token, Adjustment adjustment) const {
    if (adjustment.marks & HELD_BACK && position < params.held_back_until) return -infinity();
    score += adjustment.bias;
    int times = adjustment.marks & TIMES_IN_OUTPUT;
#pragma unroll
    for (int i = 0; i < MAX_DRAFTS; ++i) times += drafts[i] == token;
    if (times == 0 && !(adjustment.marks & IN_PROMPT)) return score;
    score = score > 0.0f ? score / params.repetition_penalty : score * params.repetition_penalty;
    return score - params.frequency_penalty * times - params.presence_penalty * min(times, 1);
  }
};
