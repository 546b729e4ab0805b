// Reads rows of the LM head's f32 logits, four tokens at a time.
#pragma once
#include "common/warp.cuh"
#include "sampling/sample.cuh"

struct LogitRows {
  const float* values;  // [rows, stride]
  int stride;           // a multiple of four
  int vocabulary;
  float scale;
  int rows;

  // Calls `visit(first, logits[4])` on the tokens from `start`, and from every `step` further on; both are multiples of
  // four. Tokens past the vocabulary read as -inf. Says whether all the others were finite.
  template <class Visit>
  INLINE bool scan(int row, int start, int step, Visit visit) const {
    constexpr int IN_FLIGHT = 4;
    bool finite = true;
    for (; start < vocabulary; start += IN_FLIGHT * step) {
      float4 quads[IN_FLIGHT];
#pragma unroll
      for (int load = 0; load < IN_FLIGHT; ++load) {
        const int first = start + load * step;
        if (first < vocabulary) quads[load] = *reinterpret_cast<const float4*>(values + i64(row) * stride + first);
      }
#pragma unroll
      for (int load = 0; load < IN_FLIGHT; ++load) {
        const int first = start + load * step;
        if (first >= vocabulary) break;
        float logits[] = {quads[load].x, quads[load].y, quads[load].z, quads[load].w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const bool real = first + i < vocabulary;
          logits[i] = real ? __fmul_rn(scale, logits[i]) : -infinity();
          finite &= !real | is_finite(logits[i]);
        }
        visit(first, logits);
      }
    }
    return finite;
  }

  INLINE float at(int row, int token) const { return __fmul_rn(scale, values[i64(row) * stride + token]); }
};

INLINE u64 warp_largest(u64 key) {
  const u32 high = __reduce_max_sync(ALL_LANES, u32(key >> 32));
  return u64(high) << 32 | __reduce_max_sync(ALL_LANES, u32(key >> 32) == high ? u32(key) : 0);
}

// Every thread gets the block's largest key.
template <int THREADS>
INLINE u64 block_largest(u64 key) {
  __shared__ u64 partials[THREADS / 32];
  key = warp_largest(key);
  __syncthreads();
  if (lane_id() == 0) partials[threadIdx.x / 32] = key;
  __syncthreads();
  return warp_largest(lane_id() < THREADS / 32 ? partials[lane_id()] : 0);
}
