// The sum of all ranks' partial sums, a token's row at a time, and the add-and-norm that follows it. Each rank's terms
// are added up and rounded to bf16, and the ranks' rows are added in rank order and rounded again, so every kernel that
// is built on this gives the same bits.
// Constants: RANKS, and those of `add_norm.cu`.
#pragma once
#include "comm/inbox.cuh"
#include "norm/terms.cuh"

constexpr int ROW_PLACES = WIDTH / 8;

using Row = uint4[CHUNKS];

INLINE int place(int row, int chunk) { return column(chunk) < WIDTH ? row * ROW_PLACES + column(chunk) / 8 : -1; }

// Adds chunks in f32, in the order given, and rounds the sum to bf16.
template <int COUNT>
INLINE uint4 sum(const uint4* terms) {
  float sums[8] = {};
#pragma unroll
  for (int term = 0; term < COUNT; ++term) add_scaled(sums, 1.0f, terms[term]);
  return pack(sums);
}

INLINE void sum_terms(const StridedRows& terms, const int* places, int token, Row& sums) {
  const Terms added(terms, places, token);
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    float values[8] = {};
    added.add_to(values, chunk, 1.0f);
    sums[chunk] = pack(values);
  }
}

INLINE void send_row(const PeerBuffers& peers, int to, int row, const Row& values) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    if (place(row, chunk) >= 0) peers.send(to, place(row, chunk), values[chunk]);
  }
}

// Receives and adds the inbox's RANKS rows from `first` on.
INLINE void sum_ranks(const PeerBuffers& peers, int first, Row& sums) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    uint4 parts[RANKS];
    peers.receive(parts, [&](int rank) { return place(first + rank, chunk); });
    sums[chunk] = sum<RANKS>(parts);
  }
}

// The arguments of `add_norm.cu` that follow its terms, and one token's residual.
struct AddNorm {
  float scale;
  StridedRows residual;
  int starts_residual;
  float epsilon;
  StridedRows out;
  Fp8RowsParams fp8;
  uint4 weights[CHUNKS][2];
  Row old;

  INLINE void load_residual(int token) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) old[chunk] = residual.load(starts_residual ? -1 : token, chunk);
  }

  INLINE void finish(int token, const Row& sums) const {
    __shared__ float warp_squares[THREADS / 32];
    float values[CHUNKS][8];
    float squares = 0.0f;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      unpack(old[chunk], values[chunk]);
      add_scaled(values[chunk], scale, sums[chunk]);
      add_squares(squares, values[chunk]);
    }
    norm_and_store(values, squares, weights, epsilon, token, residual, out, fp8, warp_squares);
  }
};
