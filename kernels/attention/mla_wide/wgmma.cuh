// The two GEMMs on WGMMA. The queries stay in the scorers' registers, which leaves shared memory to a third page and
// halves what each WGMMA reads there.
#pragma once
#include "attention/mla_wide/block.cuh"

constexpr int SCORER_REGISTERS = 184, SUMMER_REGISTERS = 160;

// With GATHERS a page's P is held back until these steps of the next page's Q K^T, so that its P V keeps the tensor
// cores busy during the next softmax.
constexpr bool HOLDS_PROBS = GATHERS;
constexpr int LEADING_STEP = 0, TRAILING_STEP = 28;

using BlockQueries = u32[KV_LORA_RANK / 16][4];

INLINE void claim_tensor_cores(Shared&) {}
INLINE void release_tensor_cores(Shared&) {}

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
INLINE void load_runs(BlockQueries& operands, const auto& piece) {
#pragma unroll
  for (int run = FIRST; run < END; ++run) set_a_fragments(operands + 2 * run, piece(0, run), piece(1, run));
#pragma unroll
  for (int i = 8 * FIRST; i < 8 * END; ++i) operands[i / 4][i % 4] = as_operand(operands[i / 4][i % 4]);
  __syncwarp();
}

INLINE void load_queries(BlockQueries& operands, Shared& shared, const bf16* queries, int count) {
  const QueryPieces piece(queries, count);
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

// Calls `hand_over_to` with each warpgroup that sums, at its step.
INLINE void score_page(float (&scores)[PAGE_TOKENS / 2], const BlockQueries& query, const Shared& shared, u32 index,
                       const auto& hand_over_to) {
  const Stage& stage = shared.stages[index % STAGES];
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < HAS_ROPE_KEYS * QK_ROPE_HEAD_DIM / 16; ++k) {
    wgmma_bf16(scores, qk_descriptor<QK_ROPE_HEAD_DIM>(shared_address(shared.rope_queries), k),
               qk_descriptor<QK_ROPE_HEAD_DIM>(shared_address(stage.keys), k), k > 0);
  }
#pragma unroll
  for (int k = 0; k < LAST_STEP; ++k) {
    if (k == LEADING_STEP) hand_over_to(LEADING);
    if (k == TRAILING_STEP) hand_over_to(TRAILING);
    score_latents(scores, query[k], stage, k);
  }
  score_latents(scores, last_fragments_descriptor(shared), stage, LAST_STEP);
  wgmma_commit();
  wgmma_wait<0>();
  fence_operands(scores);
}

INLINE void add_page(float (&sums)[COLUMNS / 2], const Shared& shared, u32 index, int warpgroup) {
  const Stage& stage = shared.stages[index % STAGES];
  const float* by_query = shared.corrections[index % STAGES];
  OnlineSoftmax<>{.correction = {by_query[own_query(0)], by_query[own_query(1)]}}.rescale(sums);
  fence_operands(sums);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < PAGE_TOKENS / 16; ++k) {
    const u64 probs = k_major_descriptor(shared_address(stage.keys) + 32 * k);
    const u32 columns = shared_address(stage.latents) + warpgroup * plane_bytes(COLUMNS, 8);
    const u64 values = v_descriptor<KV_LORA_RANK>(columns, k);
    if constexpr (FP8_KV_CACHE) {
      wgmma_f16<true>(sums, probs, values, true);
    } else {
      wgmma_bf16<true>(sums, probs, values, true);
    }
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_operands(sums);
}
