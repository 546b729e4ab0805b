// Where an MoE combine puts the sum of one rank's experts for one token. In an inbox each has a notice, which only says
// that it is there, and the sums start at the place SUMS_START.
// Constants: SUMS_START, and those of `piece.cuh` and `row.cuh`.
#pragma once
#include "comm/piece.cuh"
#include "norm/row.cuh"

INLINE int notice_place(int row, int sender) { return GREETINGS + row * RANKS + sender; }

// The place of one of this thread's chunks in the `index`-th row of sums.
INLINE int sum_place(int index, int chunk) { return SUMS_START + index * (WIDTH / 8) + column(chunk) / 8; }
