// A warp's 16 rows times COLUMNS columns of a plane in shared memory, on any card. Results lie as `softmax.cuh` says.
#pragma once
#include "attention/plane.cuh"
#include "common/mma.cuh"

INLINE void add_product(float* four, const u32 (&a)[4], u32 b0, u32 b1) {
  mma_bf16(*reinterpret_cast<float (*)[4]>(four), a, b0, b1);
}

// dots += rows * plane^T, for as many tokens as `dots` has columns. `rows` is COLUMNS / 16 operands.
template <int COLUMNS, int WIDTH = COLUMNS, int COUNT>
INLINE void add_dots(float (&dots)[COUNT], const u32 (*rows)[4], u32 plane) {
#pragma unroll
  for (int run = 0; run < COLUMNS / RUN; ++run) {
    const u32 first = plane + piece_offset<WIDTH>(lane_id() % 8, run % 2 * 4 + lane_id() / 8) + run / 2 * ATOM_BYTES;
#pragma unroll
    for (int eight = 0; eight < COUNT / 4; ++eight) {
      u32 tokens[4];
      load_matrices(tokens, first + plane_bytes(WIDTH, 8 * eight));
      add_product(dots + 4 * eight, rows[2 * run], tokens[0], tokens[1]);
      add_product(dots + 4 * eight, rows[2 * run + 1], tokens[2], tokens[3]);
    }
  }
}

// sums += weights * plane, over 16 * STEPS tokens.
template <int COLUMNS, int WIDTH = COLUMNS, int STEPS>
INLINE void add_weighted(float (&sums)[COLUMNS / 2], const u32 (&weights)[STEPS][4], u32 plane) {
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
#pragma unroll
    for (int piece = 0; piece < COLUMNS / PIECE; piece += 2) {
      const u32 own = piece_offset<WIDTH>(lane_id() % 16, piece % 8 + lane_id() / 16);
      u32 values[4];
      load_matrices_transposed(values, plane + own + piece / 8 * ATOM_BYTES + plane_bytes(WIDTH, 16 * step));
      add_product(sums + 4 * piece, weights[step], values[0], values[1]);
      add_product(sums + 4 * piece + 4, weights[step], values[2], values[3]);
    }
  }
}

// For WGMMA: a plane's columns from 16 * `step` on, to be summed over.
template <int WIDTH>
INLINE u64 across_width(u32 plane, int step) {
  constexpr u64 SWIZZLE_AND_STRIDE = u64(0x40000000 | plane_bytes(WIDTH, 8) / 16) << 32;
  return SWIZZLE_AND_STRIDE | (plane & 0x3ffff) / 16 + (step / 4 * ATOM_BYTES + step % 4 * 32) / 16;
}

// For WGMMA: a plane's tokens from 16 * `step` on, to be summed over.
template <int WIDTH>
INLINE u64 across_tokens(u32 plane, int step) {
  constexpr u64 SWIZZLE_AND_STRIDES = u64(0x40000000 | plane_bytes(WIDTH, 8) / 16) << 32 | ATOM_BYTES / 16 << 16;
  return SWIZZLE_AND_STRIDES + ((plane & 0x3ffff) / 16 + plane_bytes(WIDTH, 16 * step) / 16);
}
