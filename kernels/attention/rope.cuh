// RoPE (rotary position embedding), a piece at a time. `rotations` is a token's cosine and sine for each pair.
#pragma once
#include "attention/plane.cuh"

template <int PAIRS>
struct CosSin {
  float4 two[PAIRS / 2];

  INLINE void load(const float2* rotations, int first_pair) {
#pragma unroll
    for (int i = 0; i < PAIRS / 2; ++i) two[i] = reinterpret_cast<const float4*>(rotations + first_pair)[i];
  }

  // Makes `rotate` also divide its results by `scale`.
  INLINE void divide(float scale) {
    const float inverse = __fdividef(1.0f, scale);
#pragma unroll
    for (float4& both : two) both = {both.x * inverse, both.y * inverse, both.z * inverse, both.w * inverse};
  }

  INLINE void invert() {
#pragma unroll
    for (float4& both : two) both = {both.x, -both.y, both.z, -both.w};
  }

  INLINE void rotate(int pair, float& x, float& y) const {
    const float4 both = two[pair / 2];
    const float cos = pair % 2 ? both.z : both.x, sin = pair % 2 ? both.w : both.y;
    const float old_x = x;
    x = x * cos - y * sin;
    y = y * cos + old_x * sin;
  }
};

// Pairs each value of a piece in a head's first half with the one at the same place in the second.
INLINE void rotate_halves(uint4& first, uint4& second, const CosSin<8>& cos_sin) {
  float x[8], y[8];
  unpack(first, x);
  unpack(second, y);
#pragma unroll
  for (int i = 0; i < 8; ++i) cos_sin.rotate(i, x[i], y[i]);
  first = pack(x);
  second = pack(y);
}

INLINE void rotate_interleaved(float (&values)[8], const CosSin<4>& cos_sin) {
#pragma unroll
  for (int i = 0; i < 4; ++i) cos_sin.rotate(i, values[2 * i], values[2 * i + 1]);
}

INLINE uint4 rotate_interleaved(uint4 piece, const CosSin<4>& cos_sin) {
  float values[8];
  unpack(piece, values);
  rotate_interleaved(values, cos_sin);
  return pack(values);
}
