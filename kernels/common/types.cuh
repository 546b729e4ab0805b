// Number types and their conversions. NVRTC has no headers, so everything is spelled out.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

using bf16 = u16;    // only stored and moved; arithmetic is in f32 or on the tensor cores
using bf16x2 = u32;  // the first value is the low half
using e4m3 = u8;

#define INLINE __device__ __forceinline__

constexpr float LOG2_E = 1.4426950408889634f;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }

INLINE float infinity() { return __uint_as_float(0x7f800000); }

INLINE float to_float(bf16 value) { return __uint_as_float(u32(value) << 16); }
INLINE float2 unpack(bf16x2 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}; }

INLINE bf16x2 pack(float first, float second) {
  bf16x2 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

INLINE bf16 to_bf16(float value) { return bf16(pack(value, 0.0f)); }

INLINE void unpack(uint4 packed, float (&values)[8]) {
  const u32 words[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack(words[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

INLINE uint4 pack(const float (&v)[8]) {
  return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
}

INLINE bf16x2 multiply_add(bf16x2 a, bf16x2 b, bf16x2 term) {
  bf16x2 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(term));
  return result;
}

INLINE bf16x2 multiply(bf16x2 a, bf16x2 b) { return multiply_add(a, b, 0x80008000); }

INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE float swiglu(float gate, float up) { return __fdividef(gate, 1.0f + fast_exp2(-LOG2_E * gate)) * up; }

// Unsigned keys that sort as the floats do.
INLINE u32 ordered_key(float value) {
  const u32 bits = __float_as_uint(value);
  return bits ^ (u32(int(bits) >> 31) | 0x80000000);
}

INLINE float from_ordered_key(u32 key) { return __uint_as_float(key ^ (u32(int(~key) >> 31) | 0x80000000)); }
