// A row of logits after biases, penalties and the mask. Nothing is stored: each pass works them out as it reads.
#pragma once
#include "sampling/sample.cuh"
#include "sampling/logits.cuh"
#include "step/slot.cuh"

struct SlotTables {
  const Slot* slots;
  const Adjustment* adjustments;  // [slots, adjustment_stride]
  const u32* masks;               // [slots, mask_stride]
  int adjustment_stride;
  int mask_stride;
};

struct Scores {
  SampleParams draw;
  const Adjustment* adjustments;
  const u32* mask;
  int position;            // of the token being drawn
  int drafts[MAX_DRAFTS];  // those before it, which count as output; else -1

  // Only once the kernel's inputs are ready.
  INLINE Scores(const SampleParams& draw, const SlotTables& sequences)
      : draw(draw),
        adjustments(sequences.adjustments + i64(draw.slot) * sequences.adjustment_stride),
        mask(sequences.masks + i64(draw.slot) * sequences.mask_stride) {
    const Slot& slot = sequences.slots[draw.slot];
    position = slot.position + draw.depth + 1;
#pragma unroll
    for (int i = 0; i < MAX_DRAFTS; ++i) drafts[i] = i < draw.depth ? slot.tokens[i + 1] : -1;
  }

  // Turns the logits of four tokens, from `first` on, into their scores.
  INLINE void apply(int first, float (&values)[4]) const {
    if (draw.adjusted) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint4 two = *reinterpret_cast<const uint4*>(adjustments + first + i);
        values[i] = adjust(values[i], first + i, {__uint_as_float(two.x), two.y});
        values[i + 1] = adjust(values[i + 1], first + i + 1, {__uint_as_float(two.z), two.w});
      }
    }
    if (draw.masked) {
      const u32 allowed = mask[first / 32] >> (first % 32);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = allowed >> i & 1 ? values[i] : -infinity();
    }
  }

 private:
  INLINE float adjust(float score, int token, Adjustment adjustment) const {
    if (adjustment.marks & HELD_BACK && position < draw.held_back_until) return -infinity();
    score += adjustment.bias;
    int times = adjustment.marks & TIMES_IN_OUTPUT;
#pragma unroll
    for (int i = 0; i < MAX_DRAFTS; ++i) times += drafts[i] == token;
    if (times == 0 && !(adjustment.marks & IN_PROMPT)) return score;
    score = score > 0.0f ? score / draw.repetition_penalty : score * draw.repetition_penalty;
    return score - draw.frequency_penalty * times - draw.presence_penalty * min(times, 1);
  }
};
