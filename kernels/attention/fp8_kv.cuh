// Conversions between bf16 and the FP8 KV cache's E4M3, for cards from sm_89 on. Both ways keep a NaN.
#pragma once
#include "attention/plane.cuh"

INLINE u32 quantise(bf16x2 pair, float inverse_scale) {
  const float2 values = unpack(pair);
  const float first = values.x * inverse_scale, second = values.y * inverse_scale;
  u16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(second), "f"(first));
  return bytes;
}

// E4M3(value / scale), rounded to nearest and saturating.
INLINE uint2 quantise(uint4 piece, float scale) {
  // An IEEE division calls a subroutine, which slows a decode step.
  const float inverse = __fdividef(1.0f, scale);
  return {quantise(piece.x, inverse) | quantise(piece.y, inverse) << 16,
          quantise(piece.z, inverse) | quantise(piece.w, inverse) << 16};
}

// E4M3 to bf16, which is exact. It does not apply the scale.
INLINE bf16x2 widen(u16 bytes) {
  u32 halves;
  float first, second;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bytes));
  asm("cvt.f32.f16 %0, %1;" : "=f"(first) : "h"(u16(halves)));
  asm("cvt.f32.f16 %0, %1;" : "=f"(second) : "h"(u16(halves >> 16)));
  return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}

INLINE uint4 widen(uint2 bytes) {
  return {widen(u16(bytes.x)), widen(u16(bytes.x >> 16)), widen(u16(bytes.y)), widen(u16(bytes.y >> 16))};
}

// THREADS threads widen E4M3 into BYTES bytes of bf16.
template <int BYTES, int THREADS>
INLINE void widen_together(u8* to, const u8* from) {
  constexpr int PIECES = BYTES / (16 * THREADS);
  const int own = threadIdx.x % THREADS;
  uint2 pieces[PIECES];
#pragma unroll
  for (int i = 0; i < PIECES; ++i) pieces[i] = reinterpret_cast<const uint2*>(from)[own + i * THREADS];
#pragma unroll
  for (int i = 0; i < PIECES; ++i) reinterpret_cast<uint4*>(to)[own + i * THREADS] = widen(pieces[i]);
}
