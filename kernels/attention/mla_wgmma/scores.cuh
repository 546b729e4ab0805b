// The warpgroup of `mla_decode_wgmma.cu` that computes Q K^T and the softmax. Its queries stay in registers, which
// leaves shared memory to a third page and halves what each WGMMA reads there.
#pragma once
#include "attention/mla_wgmma/block.cuh"

constexpr int WIDTH = KV_LORA_RANK + (HAS_ROPE_KEYS ? QK_ROPE_HEAD_DIM : 0);
constexpr int RUNS = KV_LORA_RANK / RUN;
constexpr int LAST_STEP = KV_LORA_RANK / 16 - 1;

// A pair of a query in the format of the latents. The arithmetic also makes the assembler arrange the registers here,
// and not again before every WGMMA.
INLINE u32 as_operand(bf16x2 pair) {
  constexpr bf16x2 ONES = 0x3f803f80;
  return FP8_KV_CACHE ? pack_f16(unpack(pair).x, unpack(pair).y) : multiply(pair, ONES);
}

// Loads some of the queries' runs. All at once would take more registers than there are.
template <int FIRST, int END>
INLINE void load_runs(u32 (&operands)[KV_LORA_RANK / 16][4], const auto& piece) {
#pragma unroll
  for (int run = FIRST; run < END; ++run) set_a_fragments(operands + 2 * run, piece(0, run), piece(1, run));
#pragma unroll
  for (int i = 8 * FIRST; i < 8 * END; ++i) operands[i / 4][i % 4] = as_operand(operands[i / 4][i % 4]);
  __syncwarp();
}

// Takes the first `count` of `queries`. Spare rows repeat the last.
INLINE void load_queries(u32 (&operands)[KV_LORA_RANK / 16][4], Shared& shared, const bf16* queries, int count) {
  const bf16* own[] = {queries + min(own_query(0), count - 1) * WIDTH, queries + min(own_query(1), count - 1) * WIDTH};
  const auto piece = [&](int half, int run) { return load_piece(own[half], 4 * run + lane_id() % 4); };
  uint4 rope_pieces[4];
#pragma unroll
  for (int i = 0; i < 4 * HAS_ROPE_KEYS; ++i) rope_pieces[i] = piece(i / 2, KV_LORA_RANK / RUN + i % 2);
  load_runs<0, RUNS / 2>(operands, piece);
#pragma unroll
  for (int i = 0; i < 4 * HAS_ROPE_KEYS; ++i) {
    const u32 at = piece_offset<QK_ROPE_HEAD_DIM>(own_query(i / 2), i % 2 * 4 + lane_id() % 4);
    *reinterpret_cast<uint4*>(shared.rope_queries + at) = stored_order(rope_pieces[i]);
  }
  load_runs<RUNS / 2, RUNS>(operands, piece);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    shared.last_fragments[threadIdx.x / 32][i % 2 * 2 + i / 2][lane_id()] = operands[LAST_STEP][i];
  }
  fence_proxy_async();
  named_barrier_sync<WARPGROUP>(AMONG_SCORERS);
}

// With no swizzle, a fragment's four registers are WGMMA's 8 x 8 core matrices, of 128 bytes each.
INLINE u64 last_fragments_descriptor(const Shared& shared) {
  return (shared_address(shared.last_fragments) & 0x3ffff) / 16 | u64(128 / 16) << 16 | u64(256 / 16) << 32;
}

template <typename Queries>
INLINE void score_latents(float (&scores)[PAGE_TOKENS / 2], const Queries& queries, const Stage& stage, int step) {
  const u64 latents = qk_descriptor<KV_LORA_RANK>(shared_address(stage.latents), step);
  if constexpr (FP8_KV_CACHE) {
    wgmma_f16(scores, queries, latents, true);
  } else {
    wgmma_bf16(scores, queries, latents, HAS_ROPE_KEYS || step > 0);
  }
}

INLINE void score_page(float (&scores)[PAGE_TOKENS / 2], const u32 (&query)[KV_LORA_RANK / 16][4], const Shared& shared,
                       const Stage& stage) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < HAS_ROPE_KEYS * QK_ROPE_HEAD_DIM / 16; ++k) {
    wgmma_bf16(scores, qk_descriptor<QK_ROPE_HEAD_DIM>(shared_address(shared.rope_queries), k),
               qk_descriptor<QK_ROPE_HEAD_DIM>(shared_address(stage.keys), k), k > 0);
  }
#pragma unroll
  for (int k = 0; k < LAST_STEP; ++k) score_latents(scores, query[k], stage, k);
  score_latents(scores, last_fragments_descriptor(shared), stage, LAST_STEP);
  wgmma_commit();
  wgmma_wait<0>();
  fence_operands(scores);
}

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

INLINE void score_pages(Shared& shared, const SplitKvParams& split_kv, int count, const bf16* absorbed, float scale) {
  pdl_wait();
  for (u32 index = 0; int(index) < count;) {
    if (index > 0) shared.landed.wait(index);
    u32 query[KV_LORA_RANK / 16][4];
    const PageWork& first = shared.work_of(index);
    load_queries(query, shared, absorbed + i64(first.first_query) * WIDTH, first.queries);
    OnlineSoftmax<> softmax;
    for (bool ended = false; !ended; ++index) {
      Stage& stage = shared.stages[index % STAGES];
      const PageWork& work = shared.work_of(index);
      float scores[PAGE_TOKENS / 2];
      shared.landed.wait(index);
      if constexpr (FP8_KV_CACHE) shared.widened.wait(index);
      if constexpr (GATHERS) fence_proxy_async();
      score_page(scores, query, shared, stage);
      if (work.last_key - work.rows < PAGE_TOKENS - 2) {
        causal_mask(scores, work.last_key_of(own_query(0)), work.last_key_of(own_query(1)));
      }
      softmax.update(scores, scale);
      ended = __any_sync(ALL_LANES, work.is_ending);
      if (ended) normalise(softmax, scores, split_kv.lse + work.first_result, work.queries);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        shared.corrections[index % STAGES][own_query(half)] = softmax.correction[half];

      // Every warp has read the page's RoPE keys.
      named_barrier_sync<WARPGROUP>(AMONG_SCORERS);
      store_probs(stage, scores);
      if (ended && !GATHERS) clear_from(stage, work.last_key + 1);
      fence_proxy_async();
      named_barrier_arrive<THREADS>(HANDED_OVER + index % STAGES);
    }
  }
}
