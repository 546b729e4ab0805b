// A block's RMSNorm of one token's row, of which each thread holds CHUNKS chunks of eight values.
// Constants: WIDTH, THREADS.
#pragma once
#include "common/formats.cuh"
#include "common/pdl.cuh"
#include "common/memory.cuh"
#include "common/warp.cuh"

constexpr int CHUNKS = ceil_div(WIDTH, 8 * THREADS);
static_assert(WIDTH % 8 == 0);

INLINE int column(int chunk) { return 8 * (chunk * THREADS + int(threadIdx.x)); }

struct StridedRows {
  bf16* start;
  i64 stride;

  INLINE uint4& at(i64 row, int chunk) const { return *(uint4*)(start + row * stride + column(chunk)); }

  // A negative row reads as zeros.
  template <bool IS_LAST_USE = false>
  INLINE uint4 load(int row, int chunk) const {
    return load_or_zero<IS_LAST_USE>(&at(row, chunk), row >= 0 && column(chunk) < WIDTH);
  }
};

struct Fp8RowsParams {
  e4m3* values;
  float* scales;
  i64 scale_stride;
};

INLINE void load_weights(const float* weight, uint4 (&weights)[CHUNKS][2]) {
#pragma unroll
  for (int i = 0; i < 2 * CHUNKS; ++i) {
    weights[i / 2][i % 2] = load_or_zero(weight + column(i / 2) + i % 2 * 4, column(i / 2) < WIDTH);
  }
}

INLINE void add_scaled(float (&sums)[8], float scale, uint4 packed) {
  float term[8];
  unpack(packed, term);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] += scale * term[i];
}

INLINE void add_squares(float& squares, const float (&values)[8]) {
#pragma unroll
  for (float value : values) squares += value * value;
}

// Sixteen neighbouring lanes hold the 128 values that share a scale.
INLINE void store_fp8(const Fp8RowsParams& to, int token, int column, const float (&v)[8]) {
#if __CUDA_ARCH__ >= 890
  float amax = 0.0f;
#pragma unroll
  for (float value : v) amax = fmaxf(amax, fabsf(value));
  const float scale = activation_scale(warp_max<16>(amax));
  const float gain = 1.0f / scale;
  if (column >= WIDTH) return;
  *(uint2*)(to.values + i64(token) * WIDTH + column) = {pack_e4m3(gain * v[0], gain * v[1], gain * v[2], gain * v[3]),
                                                        pack_e4m3(gain * v[4], gain * v[5], gain * v[6], gain * v[7])};
  if (column % SCALE_BLOCK == 0) to.scales[column / SCALE_BLOCK * to.scale_stride + token] = scale;
#endif
}

// Stores the values as the residual and their RMSNorm as the outputs, each where it is given. `squares` is the sum of
// the squares of this thread's values.
INLINE void norm_and_store(float (&values)[CHUNKS][8], float squares, const uint4 (&weights)[CHUNKS][2], float epsilon,
                           int token, const StridedRows& residual, const StridedRows& out, const Fp8RowsParams& fp8,
                           float (&warp_squares)[THREADS / 32]) {
  const float gain = rsqrtf(block_sum(squares, warp_squares) / WIDTH + epsilon);

#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const bool inside = column(chunk) < WIDTH;
    if (inside && residual.start) residual.at(token, chunk) = pack(values[chunk]);
    const float* chunk_weights = (const float*)weights[chunk];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[chunk][i] *= gain * chunk_weights[i];
    if (inside && out.start) out.at(token, chunk) = pack(values[chunk]);
    if (fp8.values) store_fp8(fp8, token, column(chunk), values[chunk]);
  }
}
