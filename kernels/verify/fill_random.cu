// Fills memory with seeded random values for the checks. FILL: 0 E4M3, 1 normal bf16, 2 normal f32, 3 f32 around one,
// 4 bytes that are below two as E4M3 and as bf16, 5 to 7 rows of MXFP4, NVFP4 and INT4, 8 f32 powers of two.
#include "common/types.cuh"

INLINE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

// The sum of four bytes is near enough to normal.
INLINE float normal(u32 bits) {
  const int sum = (bits & 255) + (bits >> 8 & 255) + (bits >> 16 & 255) + (bits >> 24);
  return (sum - 510) * (1.0f / 147.8f);
}

// Mostly large magnitudes, as in a real block, with a tail down to the subnormals; never NaN.
INLINE u32 e4m3_byte(u32 bits) { return (bits & 0x80) | (126 - (bits & 127) * (bits >> 8 & 255) / 256); }

// A word of scales, each from one to four times the power of two below `scale`. NVFP4's are that for a half.
INLINE u32 group_scales(u32 bits, float scale) {
  const u32 exponent = __float_as_uint(scale) >> 23;
  if (FILL == 5) return exponent * 0x01010101 + (bits & 0x01010101) + (bits >> 1 & 0x01010101);
  return FILL == 6 ? 0x30303030 + (bits & 0x0f0f0f0f) : exponent * 0x00800080 + (bits & 0x00ff00ff);
}

// A four-bit row has `row_words`, of which the first `code_words` are its codes.
extern "C" __global__ void fill_random(u32* out, u64 words, u32 seed, float scale, int row_words, int code_words) {
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < words; i += u64(gridDim.x) * blockDim.x) {
    const u32 a = mix(u32(i) * 0x9e3779b9 + u32(i >> 32) + seed);
    const u32 b = mix(a + seed);
    if (FILL == 0) out[i] = e4m3_byte(a) | e4m3_byte(a >> 16) << 8 | e4m3_byte(b) << 16 | e4m3_byte(b >> 16) << 24;
    if (FILL == 1) out[i] = pack(scale * normal(a), scale * normal(b));
    if (FILL == 2) out[i] = __float_as_uint(scale * normal(a));
    if (FILL == 3) out[i] = __float_as_uint(scale * (0.5f + a * 0x1p-32f));
    if (FILL == 4) out[i] = (a & 0x8f8f8f8f) | 0x30303030 | (b & 0x0c0c0c0c);
    if (FILL == 8) out[i] = (__float_as_uint(scale) >> 23) + a % 3 - 1 << 23;
    if (FILL >= 5 && FILL <= 7) out[i] = i % row_words < code_words ? b : group_scales(b, scale);
  }
}
