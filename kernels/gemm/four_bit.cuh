// Four-bit weights, widened to bf16 in registers. Constant: FORMAT.
//
// A row is its codes, two to a byte with the earlier in the low half, and then its groups' scales, padded with zeros to
// those of a multiple of 256 columns and to 16 bytes. An MMA sums across groups, so each weight takes its scale before
// the MMA. That product is exact for MXFP4 and NVFP4; INT4's is rounded to bf16, as its checkpoints' own code does.
#pragma once
#include "common/formats.cuh"

constexpr bool FOUR_BIT = FORMAT == MXFP4 || FORMAT == NVFP4 || FORMAT == INT4;
constexpr bool HAS_ROW_SCALES = FORMAT == FP8_ROW || FORMAT == NVFP4;
constexpr int GROUP_COLUMNS = FORMAT == NVFP4 ? 16 : 32;

// The tiled back ends' k-block has this many columns, as in bf16.
constexpr int FOUR_BIT_BLOCK_K = 64;

constexpr int group_scale_bytes(int columns) { return columns / GROUP_COLUMNS * (FORMAT == INT4 ? 2 : 1); }

constexpr int four_bit_row_bytes(int columns) {
  return columns / 2 + 16 * ceil_div(group_scale_bytes(256 * ceil_div(columns, 256)), 16);
}

// E2M1 codes are moved into place as their values times 2^-126. Their scales make up 2^96 of that, and the sums take
// this for the rest.
constexpr float FOUR_BIT_SUM_GAIN = FORMAT == INT4 ? 1.0f : 0x1p30f;

// The `index`th scale of a word of them, in both halves.
INLINE bf16x2 group_scale(u32 word, int index) {
  constexpr bf16x2 TWO_TO_THE_96 = 0x6f806f80;
  if (FORMAT == INT4) return __byte_perm(word, 0, index == 0 ? 0x1010 : 0x3232);
  if (FORMAT == MXFP4) return multiply(__byte_perm(word, 0, 0x4040 + 0x101 * index) << 7, TWO_TO_THE_96);
  return multiply(widen_e4m3<0>(__byte_perm(word, 0, 0x11 * index)), TWO_TO_THE_96);
}

// One instruction, where the compiler would make two.
INLINE u32 select_bits(u32 mask, u32 where_set, u32 where_clear) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(where_set), "r"(where_clear));
  return bits;
}

// Codes `index` and `index + 4` of a word's eight, times their scale.
INLINE bf16x2 widen_codes(u32 word, int index, bf16x2 scale) {
  if constexpr (FORMAT == INT4) {
    // Set into 128's mantissa, a code counts in ones.
    constexpr bf16x2 ONE = 0x3f803f80, PLUS_128 = 0x43004300, MINUS_136 = 0xc308c308;
    return multiply(multiply_add(word >> 4 * index & 0x000f000f | PLUS_128, ONE, MINUS_136), scale);
  }
  // A byte's two codes are spread together: the later one's bits to their places, and the earlier one's four lower.
  const u32 spread =
      index < 2 ? select_bits(0x88008800, word << 8, word << 2) : select_bits(0x88008800, word, word >> 6);
  return multiply(spread << 4 * (1 - index % 2) & 0x81c081c0, scale);
}

// Eight activations, paired as `widen_codes` pairs their weights.
INLINE uint4 in_code_order(uint4 v) {
  return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632), __byte_perm(v.y, v.w, 0x5410),
          __byte_perm(v.y, v.w, 0x7632)};
}
