// UE8M0 scales, which are powers of two. In global memory they are f32, like all other scales.
#pragma once
#include "common/formats.cuh"

// `activation_scale`, rounded up so that no value saturates.
INLINE float ue8m0_activation_scale(float amax) {
  return __uint_as_float(__float_as_uint(activation_scale(amax)) + 0x007fffff & 0x7f800000);
}

INLINE u32 to_ue8m0(float power_of_two) { return __float_as_uint(power_of_two) >> 23; }
