// The gated linear unit that joins the gate and up projections. Constant: SWIGLU_OAI, for GPT-OSS's.
#pragma once
#include "common/types.cuh"

INLINE float glu(float gate, float up) {
  if (!SWIGLU_OAI) return swiglu(gate, up);
  constexpr float ALPHA = 1.702f, LIMIT = 7.0f;
  // Unlike `fminf`, these keep a NaN.
  gate = gate > LIMIT ? LIMIT : gate;
  up = fabsf(up) > LIMIT ? up > 0.0f ? LIMIT : -LIMIT : up;
  return __fdividef(gate, 1.0f + fast_exp2(-ALPHA * LOG2_E * gate)) * (up + 1.0f);
}
