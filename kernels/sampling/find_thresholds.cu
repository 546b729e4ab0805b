// Min-p, top-k and top-p filtering, in that order: writes the lowest score that they keep, and clears the row's winner.
// A block takes a row.
//
// Nothing is sorted: a radix select finds the threshold digit by digit, from histograms of integer weights, whose sums
// do not depend on the order of the atomics. It is nearly always among the best thousand or so scores, so a shortlist
// of those in shared memory is searched first.
#include "common/pdl.cuh"
#include "sampling/scores.cuh"

constexpr int THREADS = 1024;
constexpr int WARPS = THREADS / 32;
constexpr int SHORTLIST = 4096;
constexpr u32 WHOLE_MASS = 1u << 31;  // probabilities are counted in parts of this
constexpr int DIGIT_BITS = 11;
constexpr int BINS = 1 << DIGIT_BITS;
static_assert(BINS == 2 * THREADS, "a thread looks at two bins");

__shared__ u32 bins[BINS];
__shared__ uint2 found;  // a bin, and the weight still missing after the bins above it

// The sum of `value` over this thread and those before it, and over all.
INLINE uint2 block_prefix_sum(u32 value) {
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

// Raises `threshold` to the highest score at which the weight of all those from it up reaches `wanted(total weight)`,
// which is at least one. Only scores from `threshold` up count. Says false if they fall short.
template <class ForEachScore, class Weight, class Wanted>
INLINE bool radix_select(float& threshold, ForEachScore for_each_score, Weight weight, Wanted wanted) {
  u32 key = 0;
  u32 missing = 0;
#pragma unroll 1
  for (int unknown_bits = 32; unknown_bits > 0; unknown_bits -= DIGIT_BITS) {
    const int shift = max(unknown_bits - DIGIT_BITS, 0);
    const u32 span = ~0u >> (32 - unknown_bits);
    bins[threadIdx.x] = bins[THREADS + threadIdx.x] = 0;
    __syncthreads();
    for_each_score([&](float score) {
      const u32 offset = ordered_key(score + 0.0f) - key;
      if (score < threshold || offset > span) return;
      if (const u32 amount = weight(score)) atomicAdd(&bins[offset >> shift], amount);
    });
    __syncthreads();

    const u32 upper_bin = BINS - 1 - 2 * threadIdx.x;
    const u32 upper = bins[upper_bin], lower = bins[upper_bin - 1];
    const uint2 sums = block_prefix_sum(upper + lower);
    if (unknown_bits == 32) missing = wanted(sums.y);
    if (sums.y < missing) return false;
    const u32 above = sums.x - upper - lower;
    if (above < missing && missing <= sums.x) {
      found =
          missing <= above + upper ? uint2{upper_bin, missing - above} : uint2{upper_bin - 1, missing - above - upper};
    }
    __syncthreads();
    key += found.x << shift;
    missing = found.y;
  }
  threshold = from_ordered_key(key);
  return true;
}

INLINE float find_threshold(const LogitRows& logits, int row, const Scores& scores) {
  const SampleParams& params = scores.params;
  const auto in_row = [&](auto visit) {
    logits.scan(row, 4 * threadIdx.x, 4 * THREADS, [&](int first, float (&values)[4]) {
      scores.apply(first, values);
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(values[i]);
    });
  };

  // The bar is the lowest of 256 groups' best scores, which about 1,600 scores reach.
  __shared__ float shortlist[SHORTLIST];
  __shared__ int listed;
  if (threadIdx.x == 0) listed = 0;
  float mine = -infinity();
  in_row([&](float score) { mine = fmaxf(mine, score); });
  const float largest = key_value(block_largest<THREADS>(token_key(mine, 0)));
  float threshold = largest + params.temperature * params.log_min_p;
  if (params.top_k == 0 && params.top_p == 1.0f) return threshold;
  const float bar = fmaxf(threshold, -key_value(block_largest<THREADS>(token_key(-warp_max<4>(mine), 0))));

  const float exponent = fminf(LOG2_E / params.temperature, 0x1p127f);
  const auto mass = [&](float score) { return fast_exp2((score - largest) * exponent); };
  float total = 0.0f;
  in_row([&](float score) {
    if (score >= threshold) total += mass(score);
    if (score < bar || score == -infinity()) return;
    if (const int place = atomicAdd(&listed, 1); place < SHORTLIST) shortlist[place] = score;
  });
  __shared__ float partials[WARPS];
  const float unit = WHOLE_MASS / block_sum(total, partials);
  const bool fitted = listed <= SHORTLIST;
  const auto in_shortlist = [&](auto visit) {
    for (int place = threadIdx.x; place < listed; place += THREADS) visit(shortlist[place]);
  };

  if (params.top_k > 0) {
    const auto one = [](float) { return 1u; };
    const auto k = [&](u32) { return u32(params.top_k); };
    if (!fitted || !radix_select(threshold, in_shortlist, one, k)) radix_select(threshold, in_row, one, k);
  }
  if (params.top_p < 1.0f) {
    const auto weight = [&](float score) { return __float2uint_rn(mass(score) * unit); };
    const auto share = [&](u32 sum) { return max(__float2uint_ru(params.top_p * sum), 1u); };
    // A shortlist that lacks some of what top-k kept cannot tell the total.
    const bool holds_all = threshold >= bar;
    const bool knows_total = holds_all || params.top_k == 0;
    const auto wanted = [&](u32 sum) { return share(holds_all ? sum : WHOLE_MASS); };
    if (!fitted || !knows_total || !radix_select(threshold, in_shortlist, weight, wanted))
      radix_select(threshold, in_row, weight, share);
  }
  return threshold;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    find_thresholds(LogitRows logits, const SampleParams* samples, SlotTables tables, float* thresholds, u64* winners) {
  pdl_launch_dependents();
  const int row = blockIdx.x;
  const SampleParams params = samples[row];
  const bool filters = params.log_min_p > -infinity() || params.top_k > 0 || params.top_p < 1.0f;
  pdl_wait();
  float threshold = -infinity();
  if (params.slot >= 0 && params.temperature > 0.0f && filters)
    threshold = find_threshold(logits, row, Scores(params, tables));
  if (threadIdx.x == 0) thresholds[row] = threshold, winners[row] = 0;
}
