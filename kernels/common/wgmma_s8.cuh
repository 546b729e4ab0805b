// WGMMA on signed bytes, with 32 of k and exact sums, at the rate of FP8. The form is that of `wgmma_e4m3`.
#pragma once
#include "common/wgmma.cuh"

template <int COUNT>
INLINE void fence_operands(int (&d)[COUNT]) {
#pragma unroll
  for (int& value : d) asm volatile("" : "+r"(value)::"memory");
}

// clang-format off
#pragma push_macro("FOUR_VALUES")
#undef FOUR_VALUES
#define FOUR_VALUES(I) "+r"(d[I]), "+r"(d[I + 1]), "+r"(d[I + 2]), "+r"(d[I + 3])

#define DEFINE_WGMMA_S8(N, COUNT, I1, I2) \
  INLINE void wgmma_s8(int (&d)[COUNT], u64 a, u64 b, bool add) { \
    asm volatile(WGMMA(#N "k32.s32.s8.s8", COUNT, COUNT, "%" #I1 ", %" #I2 ", add") \
                 : VALUES_##COUNT : "r"(u32(add)), "l"(a), "l"(b)); \
  }

DEFINE_WGMMA_S8(64, 32, 33, 34)
DEFINE_WGMMA_S8(128, 64, 65, 66)
DEFINE_WGMMA_S8(256, 128, 129, 130)
#pragma pop_macro("FOUR_VALUES")
// clang-format on
