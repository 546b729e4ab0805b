// The warpgroup that computes Q K^T and the softmax.
#pragma once
#include "attention/mla_wide/block.cuh"

// A list has so few pages that nearly each would raise the exact maximum of one of a warp's rows, and so rescale its
// sums.
constexpr int MAX_SLACK = GATHERS ? 4 : 0;

// Zeroes a page's unused tokens: a probability of zero would not hide a NaN that an earlier sequence left.
INLINE void clear_from(Stage& stage, int first_token) {
#pragma unroll 1
  for (int token = first_token; token < PAGE_TOKENS; ++token) {
    reinterpret_cast<uint2*>(stage.latents + piece_offset<KV_LORA_RANK>(token, threadIdx.x / 2))[threadIdx.x % 2] = {};
  }
}

INLINE void store_probs(Stage& stage, const float (&probs)[PAGE_TOKENS / 2]) {
  const int row = threadIdx.x / 32 * 16 + lane_id() % 16;
#pragma unroll
  for (int step = 0; step < PAGE_TOKENS / 16; ++step) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* two = probs + 8 * step + 2 * i;
      pairs[i] = FP8_KV_CACHE ? pack_f16(two[0], two[1]) : pack(two[0], two[1]);
    }
    stmatrix(shared_address(stage.keys) + swizzled(row, 2 * step + lane_id() / 16), pairs);
  }
}

// Divides a partial result's last P and correction by the row sums, which normalises it, and writes its LSE.
INLINE void normalise(OnlineSoftmax<>& softmax, float (&probs)[PAGE_TOKENS / 2], float* lse, int queries) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float row_sum = warp_sum<4>(softmax.row_sum[half]);
    if (own_query(half) < queries) lse[own_query(half)] = softmax.row_max[half] + __log2f(row_sum);
    const float factor = __fdividef(1.0f, row_sum);
    softmax.correction[half] *= factor;
#pragma unroll
    for (int i = 2 * half; i < PAGE_TOKENS / 2; i += 4) probs[i] *= factor, probs[i + 1] *= factor;
  }
}

INLINE void hand_over(u32 index) {
  fence_proxy_async();
  named_barrier_arrive<2 * WARPGROUP>(handed_over(index, LEADING));
  named_barrier_arrive<2 * WARPGROUP>(handed_over(index, TRAILING));
}

INLINE void score_pages(Shared& shared, const SplitKvParams& split_kv, int count, const bf16* absorbed, float scale) {
  pdl_wait();
  for (u32 index = 0; int(index) < count;) {
    if (index > 0) shared.landed.wait(index);
    BlockQueries query;
    const PageWork& first = shared.work_of(index);
    load_queries(query, shared, absorbed + i64(first.first_query) * WIDTH, first.queries);
    OnlineSoftmax<> softmax;
    bool is_held = false;  // the P of the page before
    for (bool ended = false; !ended; ++index) {
      Stage& stage = shared.stages[index % STAGES];
      float scores[PAGE_TOKENS / 2];
      if (!HOLDS_PROBS || !__all_sync(ALL_LANES, shared.landed.of(index).test_wait(index / STAGES % 2))) {
        // The ring is running dry, and only a P V can free a stage.
        if (is_held) hand_over(index - 1);
        is_held = false;
        shared.landed.wait(index);
      }
      if constexpr (FP8_KV_CACHE) shared.widened.wait(index);
      if constexpr (GATHERS) fence_proxy_async();  // for a held P too
      const PageWork work = shared.work_of(index);
      score_page(scores, query, shared, index, [&](int warpgroup) {
        if (is_held) named_barrier_arrive<2 * WARPGROUP>(handed_over(index - 1, warpgroup));
      });
      if (work.last_key - work.rows < PAGE_TOKENS - 2) {
        causal_mask(scores, work.last_key_of(own_query(0)), work.last_key_of(own_query(1)));
      }
      softmax.update<MAX_SLACK>(scores, scale);
      ended = __any_sync(ALL_LANES, work.is_ending);
      if (ended) normalise(softmax, scores, split_kv.lse + shared.work_of(index).first_result, work.queries);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        shared.corrections[index % STAGES][own_query(half)] = softmax.correction[half];

      // Every warp has read the page's RoPE keys.
      named_barrier_sync<WARPGROUP>(AMONG_SCORERS);
      store_probs(stage, scores);
      if (ended && !GATHERS) clear_from(stage, work.last_key + 1);
      is_held = HOLDS_PROBS && !ended;
      if (!is_held) hand_over(index);
    }
  }
}
