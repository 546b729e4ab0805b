#pragma once
#include "common/types.cuh"

// log(1 + e^logit), without overflow.
INLINE float softplus(float logit) { return fmaxf(logit, 0.0f) + log1pf(expf(-fabsf(logit))); }
