// A lane's part of two queries, on their way from the projection to being left operands. Loading and rotating are
// apart, so that other work can hide the wait.
#pragma once
#include "attention/rope.cuh"

// Grouped attention rotates a head's halves. NEIGHBOURS is latent attention's way: pairs, in the last ROTARY values.
template <int WIDTH, bool NEIGHBOURS, int HALVES = 2>
struct Queries {
  static constexpr int RUNS = WIDTH / RUN, PAIRS = (NEIGHBOURS ? ROTARY : WIDTH) / 2;
  static constexpr int PAIRS_A_PIECE = NEIGHBOURS ? 4 : 8, TURNED_RUNS = PAIRS / (4 * PAIRS_A_PIECE);

  uint4 pieces[2][RUNS] = {};
  Turns<PAIRS_A_PIECE> sequences[HALVES][TURNED_RUNS];

  INLINE void load(int half, const bf16* head) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) pieces[half][run] = load_piece(head, 4 * run + lane_id() % 4);
  }

  INLINE void load_turns(int half, const float2* rotations, int row) {
#pragma unroll
    for (int run = 0; run < TURNED_RUNS; ++run) {
      sequences[half][run].load(rotations + i64(row) * PAIRS, PAIRS_A_PIECE * (4 * run + lane_id() % 4));
    }
  }

  INLINE void rotate_into(u32 (&operands)[WIDTH / 16][4]) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
#pragma unroll
      for (int run = 0; run < TURNED_RUNS; ++run) {
        uint4& late = pieces[half][RUNS - TURNED_RUNS + run];
        if constexpr (NEIGHBOURS) {
          late = rotate_neighbours(late, sequences[half][run]);
        } else {
          rotate_halves(pieces[half][run], late, sequences[half][run]);
        }
      }
    }
#pragma unroll
    for (int run = 0; run < RUNS; ++run) set_operands(operands + 2 * run, pieces[0][run], pieces[1][run]);
  }
};
