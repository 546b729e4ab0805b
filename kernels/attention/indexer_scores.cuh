// What the two kernels that score for the indexer share. `scores` [row, stride] is the sum over heads of
// weight * relu(query . key), for each key of a row's context, which has one for each RATIO tokens. A row whose whole
// context is selected needs none, and past a context's end `scores` may hold anything. A score's bits depend on no
// other row. Constants: HEADS, TOP_K, RATIO; INTERLEAVED, FIRST_ROTARY, and ROPE_PAIRS, the stride of the rotations.
#pragma once
#include "attention/batch.cuh"
#include "attention/paged_plane.cuh"
#include "attention/rope.cuh"
#include "common/pdl.cuh"

constexpr int RUNS = INDEX_HEAD_DIM / RUN;
constexpr int PAGE_KEYS = PAGE_TOKENS / RATIO;
static_assert(INTERLEAVED || FIRST_ROTARY == 0);

INLINE int context_of(const BatchParams& batch, int row) { return (batch.positions[row] + 1) / RATIO; }

// Scores are stored as integers in the same order, with one form of zero, since the top-k reads each more than once.
INLINE u32 stored_score(float score) { return ordered_key(score + 0.0f); }

// One head's query, of which each lane of a quad holds a piece of every run.
struct HeadQuery {
  uint4 pieces[RUNS];

  INLINE void load(const bf16* query) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) pieces[run] = load_piece(query, 4 * run + lane_id() % 4);
  }

  // Applies RoPE, and puts the values in the keys' stored order.
  INLINE void prepare(const BatchParams& batch, int row) {
    const float2* rotations = batch.rotations + i64(row) * ROPE_PAIRS;
    const int t = lane_id() % 4;
    if constexpr (INTERLEAVED) {
#pragma unroll
      for (int run = 0; run < QK_ROPE_HEAD_DIM / RUN; ++run) {
        CosSin<4> cos_sin;
        cos_sin.load(rotations, 4 * (4 * run + t));
        pieces[FIRST_ROTARY / RUN + run] = rotate_interleaved(pieces[FIRST_ROTARY / RUN + run], cos_sin);
      }
    } else {
      CosSin<8> cos_sin;
      cos_sin.load(rotations, 8 * t);
      rotate_halves(pieces[0], pieces[1], cos_sin);
    }
#pragma unroll
    for (uint4& piece : pieces) piece = stored_order(piece);
  }
};
