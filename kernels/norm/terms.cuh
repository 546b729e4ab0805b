// The terms of a rank's partial sum: a token's experts' outputs, or one row.
// Constants: TERMS; INT8_TERMS, if their rows are those of `common/int8_rows.cuh`.
#pragma once
#include "common/int8_rows.cuh"
#include "norm/row.cuh"

// A thread's chunks of one token's terms. All of their loads are in flight together.
struct Terms {
  uint4 bf16_chunks[CHUNKS][TERMS];
  Int8Chunk int8_chunks[CHUNKS][TERMS];

  // `places` has each term's row, or -1 for none.
  INLINE Terms(const StridedRows& terms, const int* places, int token) {
    int rows[TERMS];
#pragma unroll
    for (int term = 0; term < TERMS; ++term) rows[term] = places ? places[token * TERMS + term] : token * TERMS + term;
#pragma unroll
    for (int i = 0; i < CHUNKS * TERMS; ++i) {
      const int chunk = i / TERMS, term = i % TERMS;
      if constexpr (INT8_TERMS) {
        // What is absent is read from the first row, with no branch, and scaled to nothing.
        const bool is_real = rows[term] >= 0 && column(chunk) < WIDTH;
        const u8* row = reinterpret_cast<const u8*>(terms.start + u64(u32(max(rows[term], 0))) * u32(terms.stride));
        int8_chunks[chunk][term].load(row, WIDTH, column(chunk) < WIDTH ? column(chunk) : 0);
        if (!is_real) int8_chunks[chunk][term].scales = 0;
      } else {
        bf16_chunks[chunk][term] = terms.load<true>(rows[term], chunk);
      }
    }
  }

  // Adds in f32, in the terms' order.
  INLINE void add_to(float (&sums)[8], int chunk, float scale) const {
    if constexpr (INT8_TERMS) {
      float added[8];
      sum_int8(int8_chunks[chunk], added);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += scale * added[i];
    } else {
#pragma unroll
      for (int term = 0; term < TERMS; ++term) add_scaled(sums, scale, bf16_chunks[chunk][term]);
    }
  }
};
