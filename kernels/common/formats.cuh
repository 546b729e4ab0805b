// How weights are stored, and FP8's conversions.
#pragma once
#include "common/types.cuh"

// The values of a kernel's FORMAT.
constexpr int FP8_BLOCK = 0;  // scales [expert, ceil(N / 128), K / 128]
constexpr int FP8_ROW = 1;    // scales [expert, N]
constexpr int BF16 = 2;
constexpr int MXFP4 = 3;  // `gemm/four_bit.cuh` describes these three
constexpr int NVFP4 = 4;  // also has scales [expert, N]
constexpr int INT4 = 5;

constexpr int SCALE_BLOCK = 128;
constexpr float FP8_MAX = 448.0f;

// The scale of 128 activations whose largest magnitude is `amax`.
INLINE float activation_scale(float amax) { return fmaxf(amax, 1e-4f) / FP8_MAX; }

// Two E4M3 bytes (`HALF` 0 is the word's lower two) moved into place as bf16, where they read as their values times
// 2^-120, exactly and on any card.
template <int HALF>
INLINE bf16x2 shift_e4m3(u32 word) {
  u32 sign_extended;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(word), "n"(HALF == 0 ? 0x9180 : 0xb3a2));
  return (sign_extended << 4) & 0x87f087f0;
}

template <int HALF>
INLINE bf16x2 widen_e4m3(u32 word) {
  constexpr bf16x2 TWO_TO_THE_120 = 0x7b807b80;
  return multiply(shift_e4m3<HALF>(word), TWO_TO_THE_120);
}

#if __CUDA_ARCH__ >= 890
// Rounds to nearest and saturates; the first value is the low byte.
INLINE u16 pack_e4m3(float first, float second) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}

INLINE u32 pack_e4m3(float a, float b, float c, float d) { return pack_e4m3(a, b) | u32(pack_e4m3(c, d)) << 16; }
#endif
