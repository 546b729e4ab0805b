// Min-p, top-k and top-p filtering, in that order: writes the lowest score that they keep, and clears the row's winner.
// A block takes a row.
//
// Nothing is sorted: a radix select finds the threshold. It is nearly always among the best thousand or so scores, so a
// shortlist of those in shared memory is searched first.
#include "common/pdl.cuh"
#include "common/radix_select.cuh"
#include "sampling/scores.cuh"

constexpr int SHORTLIST = 4096;
constexpr u32 WHOLE_MASS = 1u << 31;  // probabilities are counted in parts of this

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
