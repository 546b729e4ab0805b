// Weights that a later kernel will want, brought into L2 while memory would otherwise be idle.
#pragma once
#include "common/memory.cuh"

struct Ahead {
  const u8* start;
  i64 bytes;

  // One warp of each of `parts` blocks calls this.
  INLINE void prefetch(int part, int parts) const {
    constexpr int PIECE = 8192;
    if (threadIdx.x % 32 != 0) return;
    for (int at = part * PIECE; at + PIECE <= int(bytes); at += parts * PIECE) prefetch_l2(start + at, PIECE);
  }
};
