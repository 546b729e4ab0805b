// Weights that a later kernel will want, brought into L2 while memory would otherwise be idle.
#pragma once
#include "common/memory.cuh"

struct Ahead {
  const u8* start;
  i64 bytes;

  // One warp of each of `parts` blocks calls this.
  INLINE void prefetch(int part, int parts) const {
    constexpr int PIECE = 4096;
    const int pieces = bytes / PIECE, share = ceil_div(pieces, parts), end = min((part + 1) * share, pieces);
    for (int piece = part * share + threadIdx.x % 32; piece < end; piece += 32)
      prefetch_l2(start + i64(piece) * PIECE, PIECE);
  }
};
