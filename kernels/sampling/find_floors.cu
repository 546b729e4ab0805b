// Writes the lowest score that min-p, then top-k, then top-p of what is left will keep, and clears the row's winner.
// A block takes a row. Nothing is sorted: a floor is found digit by digit, from histograms of integer weights, whose
// sums do not depend on the order of the atomics.
#include "common/launch.cuh"
#include "sampling/scores.cuh"

constexpr int THREADS = 1024, WARPS = THREADS / 32;
constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
static_assert(BINS == 2 * THREADS, "a thread looks at two bins");

// The sum of `value` over this thread and those before it, and over all.
INLINE uint2 running_sum(u32 value) {
  __shared__ u32 partials[WARPS];
#pragma unroll
  for (int offset = 1; offset < 32; offset *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, value, offset);
    if (lane_id() >= offset) value += earlier;
  }
  if (lane_id() == 31) partials[threadIdx.x / 32] = value;
  __syncthreads();
  const u32 partial = partials[lane_id()];
  const u32 before = __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? partial : 0);
  return {before + value, __reduce_add_sync(ALL_LANES, partial)};
}

// The highest score at which the weight of all those from it up reaches `wanted(total weight)`, which is at least one.
// Only scores from `floor` up count, and the result is `floor` when they fall short.
template <class ForEachScore, class Weight, class Wanted>
INLINE float select(ForEachScore for_each_score, float floor, Weight weight, Wanted wanted) {
  __shared__ u32 bins[BINS];
  __shared__ uint2 found;
  u32 key = 0, missing = 0;
#pragma unroll 1
  for (int unknown_bits = 32; unknown_bits > 0; unknown_bits -= DIGIT_BITS) {
    const int shift = max(unknown_bits - DIGIT_BITS, 0);
    const u32 span = ~0u >> (32 - unknown_bits);
    bins[threadIdx.x] = bins[THREADS + threadIdx.x] = 0;
    __syncthreads();
    for_each_score([&](float score) {
      const u32 offset = ordered_key(score + 0.0f) - key;
      if (score < floor || offset > span) return;
      if (const u32 amount = weight(score)) atomicAdd(&bins[offset >> shift], amount);
    });
    __syncthreads();

    const u32 upper_bin = BINS - 1 - 2 * threadIdx.x, upper = bins[upper_bin], lower = bins[upper_bin - 1];
    const uint2 sums = running_sum(upper + lower);
    if (unknown_bits == 32) missing = wanted(sums.y);
    if (sums.y < missing) return floor;
    const u32 above = sums.x - upper - lower;
    if (above < missing && missing <= sums.x) {
      found =
          missing <= above + upper ? uint2{upper_bin, missing - above} : uint2{upper_bin - 1, missing - above - upper};
    }
    __syncthreads();
    key += found.x << shift;
    missing = found.y;
  }
  return from_ordered_key(key);
}

INLINE float find_floor(const Logits& logits, int row, const Scores& scores) {
  const Draw& draw = scores.draw;
  const auto for_each_score = [&](auto visit) {
    logits.scan(row, 4 * threadIdx.x, 4 * THREADS, [&](int first, float (&values)[4]) {
      scores.apply(first, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(values[i]);
    });
  };

  float largest = -infinity();
  for_each_score([&](float score) { largest = fmaxf(largest, score); });
  largest = key_value(block_largest<THREADS>(token_key(largest, 0)));
  float floor = largest + draw.temperature * draw.log_min_p;
  if (draw.top_k > 0) {
    floor = select(for_each_score, floor, [](float) { return 1u; }, [&](u32) { return u32(draw.top_k); });
  }
  if (draw.top_p == 1.0f) return floor;

  const float exponent = fminf(LOG2_E / draw.temperature, 0x1p127f);
  const auto mass = [&](float score) { return fast_exp2((score - largest) * exponent); };
  float total = 0.0f;
  for_each_score([&](float score) { total += score >= floor ? mass(score) : 0.0f; });
  __shared__ float partials[WARPS];
  const float unit = 0x1p31f / block_sum(total, partials);
  return select(
      for_each_score, floor, [&](float score) { return __float2uint_rn(mass(score) * unit); },
      [&](u32 sum) { return max(__float2uint_ru(draw.top_p * sum), 1u); });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    find_floors(Logits logits, const Draw* draws, Sequences sequences, float* floors, u64* winners) {
  let_next_start();
  const int row = blockIdx.x;
  const Draw draw = draws[row];
  const bool cuts = draw.log_min_p > -infinity() || draw.top_k > 0 || draw.top_p < 1.0f;
  wait_for_inputs();
  float floor = -infinity();
  if (draw.slot >= 0 && draw.temperature > 0.0f && cuts) floor = find_floor(logits, row, Scores(draw, sequences));
  if (threadIdx.x == 0) floors[row] = floor, winners[row] = 0;
}
