// WGMMA on f16, to which E4M3 widens in one instruction a pair. The forms are those of `wgmma_bf16`.
#pragma once
#include "common/wgmma.cuh"

using f16x2 = u32;

INLINE f16x2 pack_f16(float first, float second) {
  f16x2 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Exact, and a NaN stays one.
INLINE f16x2 e4m3_to_f16(u16 bytes) {
  f16x2 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
}

// clang-format off
INLINE void wgmma_f16(float (&d)[32], const u32 (&a)[4], u64 b, bool add) {
  asm volatile(WGMMA("64k16.f32.f16.f16", 32, 32, "{%33, %34, %35, %36}, %37, add, 1, 1, 0")
               : VALUES_32 : "r"(u32(add)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

INLINE void wgmma_f16(float (&d)[32], u64 a, u64 b, bool add) {
  asm volatile(WGMMA("64k16.f32.f16.f16", 32, 32, "%33, %34, add, 1, 1, 0, 0")
               : VALUES_32 : "r"(u32(add)), "l"(a), "l"(b));
}

template <bool N_MAJOR>
INLINE void wgmma_f16(float (&d)[128], u64 a, u64 b, bool add) {
  asm volatile(WGMMA("256k16.f32.f16.f16", 128, 128, "%129, %130, add, 1, 1, 0, %131")
               : VALUES_128 : "r"(u32(add)), "l"(a), "l"(b), "n"(int(N_MAJOR)));
}
// clang-format on
