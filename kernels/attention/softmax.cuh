// Online softmax over keys that arrive a tile at a time, for a warp's 16 rows in the MMA accumulator's layout: a lane
// holds columns 8i + 2(lane % 4) and the next of its upper row at [4i] and [4i + 1], and of its lower row at the next
// two.
#pragma once
#include "attention/plane.cuh"

// The maximum of a row with no key yet. It is finite, so that no infinity is taken from an infinity.
constexpr float NO_MAX = -1e30f;

constexpr int half_of(int index) { return index / 2 % 2; }

// The causal mask: hides each row's keys after its `last`, counted from the tile's first.
template <int COUNT>
INLINE void causal_mask(float (&scores)[COUNT], int upper_last, int lower_last) {
  const int own = lane_id() % 4 * 2;
  const int last[] = {upper_last - own, lower_last - own};
#pragma unroll
  for (int i = 0; i < COUNT; ++i) scores[i] = i / 4 * 8 + i % 2 > last[half_of(i)] ? -infinity() : scores[i];
}

// A sliding window's mask: hides each row's keys before its `first`, counted from the tile's first.
template <int COUNT>
INLINE void window_mask(float (&scores)[COUNT], int upper_first, int lower_first) {
  const int own = lane_id() % 4 * 2;
  const int first[] = {upper_first - own, lower_first - own};
#pragma unroll
  for (int i = 0; i < COUNT; ++i) scores[i] = i / 4 * 8 + i % 2 < first[half_of(i)] ? -infinity() : scores[i];
}

// What an attention sink adds to the sum of a softmax whose maximum, in base two, is `row_max`. Where that overflows,
// the output rightly becomes zero.
INLINE float sink_term(float sink, float row_max) { return fast_exp2(fmaf(sink, LOG2_E, -row_max)); }

// With HALVES = 1 only the upper rows count, and the lower ones are left as they are.
// LANES lanes hold a row.
template <int HALVES = 2, int LANES = 4>
struct OnlineSoftmax {
  float row_max[2] = {NO_MAX, NO_MAX};  // of the scores times `scale`
  float row_sum[2] = {};                // this lane's part
  float correction[2];                  // by which the latest tile rescales earlier sums

  // Turns scores into probabilities, not yet normalised. `scale` is positive and includes log2(e). A row keeps its
  // maximum until a score passes it by more than SLACK, so probabilities may reach 2^SLACK.
  template <int SLACK = 0, int COUNT>
  INLINE void update(float (&scores)[COUNT], float scale) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < COUNT; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float tile_max = scale * warp_max<LANES>(fmaxf(even, odd));
      float new_max = fmaxf(row_max[half], tile_max);
      if (SLACK > 0 && tile_max <= row_max[half] + SLACK) new_max = row_max[half];
      correction[half] = fast_exp2(row_max[half] - new_max);
      row_max[half] = new_max;
      row_sum[half] *= correction[half];
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (half_of(i) >= HALVES) continue;
      scores[i] = fast_exp2(fmaf(scores[i], scale, -row_max[half_of(i)]));
      row_sum[half_of(i)] += scores[i];
    }
  }

  // After the first few tiles a row's maximum seldom grows. The whole warp calls this.
  template <int COUNT>
  INLINE void rescale(float (&sums)[COUNT]) const {
    if (__all_sync(ALL_LANES, correction[0] == 1.0f && correction[HALVES - 1] == 1.0f)) return;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (half_of(i) < HALVES) sums[i] *= correction[half_of(i)];
    }
  }
};

// P as the A fragments of P V.
template <int STEPS>
INLINE void pack_probs(u32 (&operands)[STEPS][4], const float (&probs)[8 * STEPS]) {
#pragma unroll
  for (int i = 0; i < 4 * STEPS; ++i) operands[i / 4][i % 4] = pack(probs[2 * i], probs[2 * i + 1]);
}

// Writes the upper or the lower row of the P V accumulators, times `factor`, as bf16.
template <int COUNT>
INLINE void store_sums(bf16* row, const float (&sums)[COUNT], int half, float factor) {
#pragma unroll
  for (int run = 0; run < COUNT / 16; ++run) {
    float values[PIECE];
#pragma unroll
    for (int i = 0; i < PIECE; ++i) values[i] = factor * sums[16 * run + i / 2 * 4 + 2 * half + i % 2];
    store_piece(row, 4 * run + lane_id() % 4, pack(values));
  }
}
