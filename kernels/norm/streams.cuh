// What the two kernels of mHC share; `HyperConnection` in Rust has the maths. Constants: HIDDEN, and MIXER_ROWS.
#pragma once
#include "attention/batch.cuh"
#include "common/pdl.cuh"

constexpr int STREAMS = 4;
// A token's mixing weights are `post`, and then the rows of `comb`.
constexpr int MIXING_WEIGHTS = STREAMS * (1 + STREAMS);
// Each slice of the columns leaves 32 partial sums for a token: the mixer's rows, and then the sum of squares.
constexpr int SLICE_COLUMNS = 32 * PIECE;
constexpr int SLICES = ceil_div(HIDDEN, SLICE_COLUMNS);
