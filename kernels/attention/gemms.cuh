// Attention's two GEMMs, S = Q K^T and O += P V, with K and V as planes in shared memory: on `mma.sync` for a warp's 16
// rows, and as WGMMA descriptors. Accumulators are laid out as `softmax.cuh` says.
#pragma once
#include "attention/plane.cuh"
#include "common/mma.cuh"

INLINE void mma_accumulate(float* four, const u32 (&a)[4], u32 b0, u32 b1) {
  mma_bf16(*reinterpret_cast<float (*)[4]>(four), a, b0, b1);
}

// dots += rows * plane^T, for as many tokens as `dots` has columns. `rows` is COLUMNS / 16 A fragments.
template <int COLUMNS, int WIDTH = COLUMNS, int COUNT>
INLINE void gemm_qk(float (&dots)[COUNT], const u32 (*rows)[4], u32 plane) {
#pragma unroll
  for (int run = 0; run < COLUMNS / RUN; ++run) {
    const u32 first = plane + piece_offset<WIDTH>(lane_id() % 8, run % 2 * 4 + lane_id() / 8) + run / 2 * ATOM_BYTES;
#pragma unroll
    for (int eight = 0; eight < COUNT / 4; ++eight) {
      u32 tokens[4];
      ldmatrix(tokens, first + plane_bytes(WIDTH, 8 * eight));
      mma_accumulate(dots + 4 * eight, rows[2 * run], tokens[0], tokens[1]);
      mma_accumulate(dots + 4 * eight, rows[2 * run + 1], tokens[2], tokens[3]);
    }
  }
}

// sums += probs * plane, over 16 * STEPS tokens.
template <int COLUMNS, int WIDTH = COLUMNS, int STEPS>
INLINE void gemm_pv(float (&sums)[COLUMNS / 2], const u32 (&probs)[STEPS][4], u32 plane) {
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
#pragma unroll
    for (int piece = 0; piece < COLUMNS / PIECE; piece += 2) {
      const u32 own = piece_offset<WIDTH>(lane_id() % 16, piece % 8 + lane_id() / 16);
      u32 values[4];
      ldmatrix_trans(values, plane + own + piece / 8 * ATOM_BYTES + plane_bytes(WIDTH, 16 * step));
      mma_accumulate(sums + 4 * piece, probs[step], values[0], values[1]);
      mma_accumulate(sums + 4 * piece + 4, probs[step], values[2], values[3]);
    }
  }
}

// The WGMMA descriptor of a plane as Q or K: the sum runs over its columns, from 16 * `step` on.
template <int WIDTH>
INLINE u64 qk_descriptor(u32 plane, int step) {
  constexpr u64 SWIZZLE_AND_STRIDE = u64(0x40000000 | plane_bytes(WIDTH, 8) / 16) << 32;
  return SWIZZLE_AND_STRIDE | (plane & 0x3ffff) / 16 + (step / 4 * ATOM_BYTES + step % 4 * 32) / 16;
}

// The WGMMA descriptor of a plane as V: the sum runs over its tokens, from 16 * `step` on.
template <int WIDTH>
INLINE u64 v_descriptor(u32 plane, int step) {
  constexpr u64 SWIZZLE_AND_STRIDES = u64(0x40000000 | plane_bytes(WIDTH, 8) / 16) << 32 | ATOM_BYTES / 16 << 16;
  return SWIZZLE_AND_STRIDES + ((plane & 0x3ffff) / 16 + plane_bytes(WIDTH, 16 * step) / 16);
}
