// Add and norm, a block for each token: residual += scale x (the sum of the token's terms), and then
// out = rms_norm(residual) x weight, in bf16 and, where `fp8` is given, in E4M3 too.
// With no residual it is the plain norm of the terms' sum. Constants: WIDTH, THREADS, TERMS.
#include "common/formats.cuh"
#include "common/launch.cuh"
#include "common/memory.cuh"
#include "common/warp.cuh"

constexpr int CHUNKS = ceil_div(WIDTH, 8 * THREADS);  // of 8 values, for each thread
static_assert(WIDTH % 8 == 0);

struct Rows {
  bf16* start;
  i64 stride;

  INLINE uint4& chunk(i64 row, int column) const { return *(uint4*)(start + row * stride + column); }
};

struct Fp8Rows {
  e4m3* values;
  float* scales;
  i64 scale_stride;
};

// Sixteen neighbouring lanes hold the 128 values that share a scale.
INLINE void store_fp8(const Fp8Rows& to, int token, int column, const float (&v)[8]) {
#if __CUDA_ARCH__ >= 890
  float peak = 0.0f;
#pragma unroll
  for (float value : v) peak = fmaxf(peak, fabsf(value));
  const float scale = activation_scale(warp_max<16>(peak)), gain = 1.0f / scale;
  if (column >= WIDTH) return;
  *(uint2*)(to.values + i64(token) * WIDTH + column) = {pack_e4m3(gain * v[0], gain * v[1], gain * v[2], gain * v[3]),
                                                        pack_e4m3(gain * v[4], gain * v[5], gain * v[6], gain * v[7])};
  if (column % SCALE_BLOCK == 0) to.scales[column / SCALE_BLOCK * to.scale_stride + token] = scale;
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS)
    add_norm(Rows terms, const int* places, float scale, Rows residual, int starts_residual, const float* weight,
             float epsilon, Rows out, Fp8Rows fp8) {
  __shared__ float warp_squares[THREADS / 32];
  let_next_start();
  const int token = blockIdx.x;
  const auto column = [](int chunk) { return 8 * (chunk * THREADS + int(threadIdx.x)); };
  const auto load = [&](const Rows& rows, int row, int chunk) {
    return load_or_zero(&rows.chunk(row, column(chunk)), row >= 0 && column(chunk) < WIDTH);
  };
  uint4 weights[CHUNKS][2];
#pragma unroll
  for (int i = 0; i < 2 * CHUNKS; ++i) {
    weights[i / 2][i % 2] = load_or_zero(weight + column(i / 2) + i % 2 * 4, column(i / 2) < WIDTH);
  }
  wait_for_inputs();

  int rows[TERMS];
#pragma unroll
  for (int term = 0; term < TERMS; ++term) rows[term] = places ? places[token * TERMS + term] : token * TERMS + term;
  uint4 old[CHUNKS], added[CHUNKS][TERMS];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    old[chunk] = load(residual, starts_residual ? -1 : token, chunk);
#pragma unroll
    for (int term = 0; term < TERMS; ++term) added[chunk][term] = load(terms, rows[term], chunk);
  }
  float values[CHUNKS][8], squares = 0.0f;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    unpack(old[chunk], values[chunk]);
#pragma unroll
    for (uint4 packed : added[chunk]) {
      float term[8];
      unpack(packed, term);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[chunk][i] += scale * term[i];
    }
#pragma unroll
    for (float value : values[chunk]) squares += value * value;
  }
  const float gain = rsqrtf(block_sum(squares, warp_squares) / WIDTH + epsilon);

#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const bool inside = column(chunk) < WIDTH;
    if (inside && residual.start) residual.chunk(token, column(chunk)) = pack(values[chunk]);
    const float* chunk_weights = (const float*)weights[chunk];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[chunk][i] *= gain * chunk_weights[i];
    if (inside && out.start) out.chunk(token, column(chunk)) = pack(values[chunk]);
    if (fp8.values) store_fp8(fp8, token, column(chunk), values[chunk]);
  }
}
