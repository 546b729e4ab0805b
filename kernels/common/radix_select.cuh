// A block's radix select: finds a threshold digit by digit, from histograms of integer weights, whose sums do not
// depend on the order of the atomics.
#pragma once
#include "common/prefix_sum.cuh"

constexpr int THREADS = 1024;
constexpr int WARPS = THREADS / 32;
constexpr int DIGIT_BITS = 11;
constexpr int BINS = 1 << DIGIT_BITS;
static_assert(BINS == 2 * THREADS, "a thread looks at two bins");

__shared__ u32 bins[BINS];
__shared__ uint2 found;  // a bin, and the weight still missing after the bins above it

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
    const uint2 sums = block_prefix_sum<WARPS>(upper + lower);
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
