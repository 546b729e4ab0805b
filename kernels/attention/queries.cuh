// A lane's part of two queries, on their way from the projection through RoPE to being A fragments. Loading and
// rotating are apart, so that other work can hide the loads' latency.
#pragma once
#include "attention/rope.cuh"

// GQA's RoPE pairs the two halves of a head's first ROTATED values (NeoX style). MLA's is INTERLEAVED: it pairs
// neighbours, in the last ROTATED values.
template <int WIDTH, int ROTATED, bool INTERLEAVED, int HALVES = 2>
struct Queries {
  static constexpr int RUNS = WIDTH / RUN;
  static constexpr int PAIRS = ROTATED / 2;
  static constexpr int PAIRS_A_PIECE = INTERLEAVED ? 4 : 8;
  static constexpr int ROPE_RUNS = PAIRS / (4 * PAIRS_A_PIECE);

  uint4 pieces[2][RUNS] = {};
  CosSin<PAIRS_A_PIECE> cos_sin[HALVES][ROPE_RUNS];

  INLINE void load(int half, const bf16* head) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) pieces[half][run] = load_piece(head, 4 * run + lane_id() % 4);
  }

  INLINE void load_cos_sin(int half, const float2* rotations, int row) {
#pragma unroll
    for (int run = 0; run < ROPE_RUNS; ++run) {
      cos_sin[half][run].load(rotations + i64(row) * PAIRS, PAIRS_A_PIECE * (4 * run + lane_id() % 4));
    }
  }

  INLINE void rotate_into(u32 (&operands)[WIDTH / 16][4]) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
#pragma unroll
      for (int run = 0; run < ROPE_RUNS; ++run) {
        uint4& late = pieces[half][(INTERLEAVED ? RUNS - ROPE_RUNS : ROPE_RUNS) + run];
        if constexpr (INTERLEAVED) {
          late = rotate_interleaved(late, cos_sin[half][run]);
        } else {
          rotate_halves(pieces[half][run], late, cos_sin[half][run]);
        }
      }
    }
#pragma unroll
    for (int run = 0; run < RUNS; ++run) set_a_fragments(operands + 2 * run, pieces[0][run], pieces[1][run]);
  }
};
