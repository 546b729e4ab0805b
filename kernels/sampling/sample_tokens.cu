// Gumbel-max sampling: among the scores that reach the row's threshold, the largest `score / temperature + noise` is a
// fair sample. Blocks along x share row y, and leave its best key in `winners`; a maximum is the same however the row
// is divided.
#include "common/pdl.cuh"
#include "sampling/scores.cuh"

constexpr int THREADS = 256;

// MurmurHash3's finaliser.
INLINE u32 mix(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

INLINE float fast_log(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y * (1.0f / LOG2_E);
}

// The reference's `gumbel(noise_bits(seed, position, token))`.
struct Noise {
  u32 first_key, second_key;

  INLINE Noise(const SampleParams& params, u32 position)
      : first_key(mix(mix(mix(position ^ 0x9e3779b9) ^ params.seed_low) ^ params.seed_high)),
        second_key(mix(mix(mix(params.seed_high ^ 0x7f4a7c15) ^ params.seed_low) ^ position)) {}

  INLINE float of(int token) const {
    const float u = fminf((float(mix(mix(token ^ first_key) ^ second_key)) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
    // Winners have a small u, where -log(1 - u) needs its series.
    const float series = u * fmaf(u, fmaf(u, fmaf(u, 1.0f / 4, 1.0f / 3), 1.0f / 2), 1.0f);
    return -fast_log(u < 1.0f / 32 ? series : -fast_log(1.0f - u));
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    sample_tokens(LogitRows logits, const SampleParams* samples, SlotTables tables, const float* thresholds,
                  u64* winners) {
  pdl_launch_dependents();
  const int row = blockIdx.y;
  const SampleParams params = samples[row];
  pdl_wait();
  if (params.slot < 0) return;
  const Scores scores(params, tables);
  const Noise noise(params, scores.position);
  const float threshold = thresholds[row];
  // Below one the temperature scales the noise instead, so that nothing overflows and zero is greedy.
  const float score_weight = 1.0f / fmaxf(params.temperature, 1.0f);
  const float noise_weight = fminf(params.temperature, 1.0f);

  float best = -infinity();
  int best_token = 0;
  const auto compete = [&](int first, float (&values)[4]) {
    scores.apply(first, values);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float value = fmaf(values[i], score_weight, __fmul_rn(noise_weight, noise.of(first + i)));
      if (values[i] >= threshold && value > best) best = value, best_token = first + i;
    }
  };
  const bool finite = logits.scan(row, 4 * (blockIdx.x * THREADS + threadIdx.x), 4 * gridDim.x * THREADS, compete);
  const u64 key = block_largest<THREADS>(finite ? token_key(best, best_token) : NOT_FINITE);
  if (threadIdx.x == 0) atomicMax(&winners[row], key);
}
