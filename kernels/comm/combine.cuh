// Where an MoE combine puts the sum of one rank's experts for one token.
// Constants: those of `piece.cuh` and `row.cuh`.
#pragma once
#include "comm/piece.cuh"
#include "norm/row.cuh"

// The place of one of this thread's chunks in the `index`-th row of sums, or -1.
INLINE int sum_place(int index, int chunk) {
  return column(chunk) < WIDTH ? GREETINGS + index * (WIDTH / 8) + column(chunk) / 8 : -1;
}
