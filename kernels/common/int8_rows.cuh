// Rows of 8-bit integers, in which narrow experts' outputs take little over half of bf16's bytes.
//
// A row of `width` values has a byte for each, which is 128 + value / scale, and then bf16 scales. Both follow the
// MMA's accumulators, so that a GEMM's lanes exchange nothing. In each *piece* of 128 columns, lane t of four has
// columns 2t and 2t + 1 of every eight, and one scale for those 32. Sixteen columns are a word from each lane: two of
// the first eight, and two of the second.
#pragma once
#include "common/warp.cuh"

constexpr int INT8_PIECE = 128;

// The byte of its row at which a lane's scale lies.
INLINE int int8_scale_offset(int width, int piece, int lane) { return width + int(sizeof(bf16)) * (4 * piece + lane); }

// Keeps a NaN, which must reach the logits.
INLINE float max_magnitude(float amax, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(value)));
  return amax;
}

// The half step leaves room for the scale's own rounding.
INLINE bf16 int8_scale(float amax) { return to_bf16(amax * (1.0f / 126.5f)); }

// Adding 1.5 x 2^23 rounds a value to a whole number, and leaves that in the lowest bits.
INLINE u32 pack_int8(float a, float b, float c, float d, float inverse_scale) {
  const auto rounded = [&](float value) { return __float_as_uint(fmaf(value, inverse_scale, 0x1.8p23f + 128)); };
  return __byte_perm(__byte_perm(rounded(a), rounded(b), 0x40), __byte_perm(rounded(c), rounded(d), 0x40), 0x5410);
}

// A thread's share of sixteen columns: two lanes' words, and their scales.
struct Int8Chunk {
  uint2 words;
  bf16x2 scales;

  // `column` is a multiple of eight.
  INLINE void load(const u8* row, int width, u32 column) {
    words = *reinterpret_cast<const uint2*>(row + column);
    scales = *reinterpret_cast<const bf16x2*>(row + int8_scale_offset(width, column / INT8_PIECE, column % 16 / 4));
  }
};

// The sum of chunks at the thread's eight columns. Neighbouring lanes hold neighbouring columns, and all call this.
template <int COUNT>
INLINE void sum_int8(const Int8Chunk (&chunks)[COUNT], float (&sums)[8]) {
  // A byte in the mantissa of 2^15 adds its value, so the offsets can be taken off once for all chunks.
  constexpr u32 TWO_TO_THE_15 = 0x47000000;
  float2 offsets = {};
#pragma unroll
  for (const Int8Chunk& chunk : chunks) {
    offsets.x -= (0x1p15f + 128) * unpack(chunk.scales).x;
    offsets.y -= (0x1p15f + 128) * unpack(chunk.scales).y;
  }
  float eights[2][4];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const bool is_second_word = i >= 4;
    float sum = is_second_word ? offsets.y : offsets.x;
#pragma unroll
    for (const Int8Chunk& chunk : chunks) {
      const u32 raised =
          __byte_perm(TWO_TO_THE_15, is_second_word ? chunk.words.y : chunk.words.x, 0x3040 | i % 4 << 4);
      sum += __uint_as_float(raised) * (is_second_word ? unpack(chunk.scales).y : unpack(chunk.scales).x);
    }
    eights[i / 2 % 2][i / 4 * 2 + i % 2] = sum;
  }
  // Each of two lanes has half of both eights.
  const bool is_odd = lane_id() % 2;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float theirs = __shfl_xor_sync(ALL_LANES, is_odd ? eights[0][i] : eights[1][i], 1);
    sums[i] = is_odd ? theirs : eights[0][i];
    sums[4 + i] = is_odd ? eights[1][i] : theirs;
  }
}
