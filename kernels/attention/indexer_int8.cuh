// An indexer's key, or one head's query, as signed bytes with one scale. Each is a 128-byte row of a swizzled tile.
#pragma once
#include "attention/plane.cuh"
#include "common/int8_rows.cuh"
#include "common/wgmma.cuh"

// A quad rounds the `row` of which each lane holds a piece of every run. Gives its scale.
INLINE float store_int8(u8* tile, int row, const uint4 (&pieces)[INDEX_HEAD_DIM / RUN]) {
  constexpr u32 TO_SIGNED = 0x80808080;
  float values[INDEX_HEAD_DIM / RUN][PIECE];
  float amax = 1e-30f;
#pragma unroll
  for (int run = 0; run < INDEX_HEAD_DIM / RUN; ++run) {
    unpack(pieces[run], values[run]);
#pragma unroll
    for (float value : values[run]) amax = fmaxf(amax, fabsf(value));
  }
  amax = warp_max<4>(amax);
  const float inverse = 127.0f / amax;
  const auto word = [&](int i) {
    const float* four = values[i / 2] + i % 2 * 4;
    return pack_int8(four[0], four[1], four[2], four[3], inverse) ^ TO_SIGNED;
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    *reinterpret_cast<uint4*>(tile + swizzled(row, 4 * half + lane_id() % 4)) = {
        word(4 * half), word(4 * half + 1), word(4 * half + 2), word(4 * half + 3)};
  }
  return amax * (1.0f / 127);
}
