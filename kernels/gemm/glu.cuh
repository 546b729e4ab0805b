// The gated linear unit that joins the gate and up projections. Constant: GLU, which counts the kinds of `Glu` in Rust.
#pragma once
#include "common/types.cuh"

INLINE float glu(float gate, float up) {
  if (GLU == 0) return swiglu(gate, up);
  constexpr bool IS_OAI = GLU == 1;
  constexpr float LIMIT = IS_OAI ? 7.0f : 10.0f;
  // Unlike `fminf`, these keep a NaN.
  gate = gate > LIMIT ? LIMIT : gate;
  up = fabsf(up) > LIMIT ? up > 0.0f ? LIMIT : -LIMIT : up;
  if (!IS_OAI) return swiglu(gate, up);
  return __fdividef(gate, 1.0f + fast_exp2(-1.702f * LOG2_E * gate)) * (up + 1.0f);
}
