// The input of NVFP4 weights on tcgen05, which multiplies them only by NVFP4. One rounding to four bits would move a
// row by 9%, so a value is the sum of two terms: that rounding, and the rounding of what it left.
//
// Each 128 columns of a row become 64 bytes of first terms and 64 of second. `scales` is [width / 128, scale_stride]
// times 16 E4M3 bytes, one for each 16 codes in their order, and then an f32 for each row, which scales it all.
// A block takes a row. Constant: THREADS.
#include "common/pdl.cuh"
#include "common/warp.cuh"
#include "gemm/ue8m0.cuh"

constexpr int GROUP = 16;
constexpr float FP4_MAX = 6.0f;

// Rounds to nearest and saturates; the first value is the low half of the byte. `rounded` gets the codes' values.
INLINE u32 pack_e2m1(float first, float second, float (&rounded)[2]) {
  u32 codes;
  asm("{ .reg .b8 pair; .reg .b32 halves; .reg .b16 low, high; cvt.rn.satfinite.e2m1x2.f32 pair, %4, %3; "
      "cvt.u32.u8 %0, pair; cvt.rn.f16x2.e2m1x2 halves, pair; mov.b32 {low, high}, halves; "
      "cvt.f32.f16 %1, low; cvt.f32.f16 %2, high; }"
      : "=r"(codes), "=f"(rounded[0]), "=f"(rounded[1])
      : "f"(first), "f"(second));
  return codes;
}

INLINE float largest_magnitude(const float (&values)[GROUP]) {
  float amax = 0.0f;
#pragma unroll
  for (float value : values) amax = fmaxf(amax, fabsf(value));
  return amax;
}

// Stores the group's nearest NVFP4, and leaves in `values` what that misses.
INLINE void take_term(float (&values)[GROUP], uint2& codes, u8& stored_scale) {
  const u16 scale_code = pack_e4m3(largest_magnitude(values) / FP4_MAX, 0.0f);
  const float scale = __uint_as_float(widen_e4m3<0>(scale_code) << 16);
  const float inverse = scale > 0.0f ? 1.0f / scale : 0.0f;
  u32 words[2] = {};
#pragma unroll
  for (int i = 0; i < GROUP; i += 2) {
    float rounded[2];
    words[i / 8] |= pack_e2m1(values[i] * inverse, values[i + 1] * inverse, rounded) << 4 * (i % 8);
    values[i] -= rounded[0] * scale, values[i + 1] -= rounded[1] * scale;
  }
  codes = {words[0], words[1]};
  stored_scale = scale_code;
}

// For rows that are sorted by expert, `tile_count` says how many tiles of `tile_tokens` are in use; else it is null.
extern "C" __global__ void quantise_fp4_pairs(const bf16* rows, int stride, int width, uint2* codes, u8* scales,
                                              int scale_stride, const int* tile_count, int tile_tokens) {
  __shared__ float amaxes[THREADS / 32];
  pdl_launch_dependents();
  const i64 row = blockIdx.x;
  const auto load = [&](int column, float (&values)[GROUP]) {
#pragma unroll
    for (int i = 0; i < GROUP; i += 8) {
      unpack(*reinterpret_cast<const uint4*>(rows + row * stride + column + i),
             reinterpret_cast<float (&)[8]>(values[i]));
    }
  };
  pdl_wait();
  if (tile_count && row >= *tile_count * tile_tokens) return;

  float values[GROUP], amax = 0.0f;
  for (int column = GROUP * threadIdx.x; column < width; column += GROUP * THREADS) {
    load(column, values);
    amax = fmaxf(amax, largest_magnitude(values));
  }
  amax = warp_max(amax);
  if (lane_id() == 0) amaxes[threadIdx.x / 32] = amax;
  __syncthreads();
  // The largest group's scale then nearly fills E4M3.
  const float row_scale = ue8m0_activation_scale(warp_max(amaxes[lane_id() % (THREADS / 32)]) / FP4_MAX);
  const float inverse = 1.0f / row_scale;
  if (threadIdx.x == 0)
    reinterpret_cast<float*>(scales + i64(width) / SCALE_BLOCK * scale_stride * 16)[row] = row_scale;

  for (int column = GROUP * threadIdx.x; column < width; column += GROUP * THREADS) {
    load(column, values);
#pragma unroll
    for (float& value : values) value *= inverse;
    const i64 k_block = column / SCALE_BLOCK;
#pragma unroll
    for (int term = 0; term < 2; ++term) {
      const int group = 8 * term + column % SCALE_BLOCK / GROUP;
      take_term(values, codes[row * width / 8 + 16 * k_block + group],
                scales[(k_block * scale_stride + row) * 16 + group]);
    }
  }
}
