// The two GEMMs on tcgen05, as MMAs of 64 rows. Those take half of each warp's lanes of tensor memory (TMEM), so Q and
// S lie in the first halves, and one page's P V in the second. The running sums stay in registers.
#pragma once
#include "attention/mla_wide/block.cuh"
#include "common/tmem_operands.cuh"

static_assert(!FP8_KV_CACHE);

constexpr int SCORER_REGISTERS = 104, SUMMER_REGISTERS = 200;
constexpr bool HOLDS_PROBS = false;

constexpr u32 SCORES_AT = 0;
constexpr u32 QUERIES_AT = SCORES_AT + PAGE_TOKENS;
constexpr u32 PARTIAL_SUMS_AT = tmem_address(16, 0);

// They lie in tensor memory.
struct BlockQueries {};

// Before the next kernel may start: a block of that which took this SM's tensor memory first would wait for ever.
INLINE void claim_tensor_cores(Shared& shared) {
  if (warp_id() == 0) tmem_alloc(shared_address(&shared.tmem));
  if (threadIdx.x < 3) shared.multiplied[threadIdx.x].init();
  tcgen05_fence_before_sync();
  __syncthreads();
  tcgen05_fence_after_sync();
}

INLINE void release_tensor_cores(Shared& shared) {
  __syncthreads();
  tcgen05_fence_after_sync();
  if (warp_id() == 0) tmem_dealloc(shared.tmem);
}

INLINE u32 own_lanes(const Shared& shared) { return shared.tmem + tmem_address(warp_id() % 4 * 32, 0); }

// One thread issues a page's `mmas`, and its warpgroup waits for them. A barrier of the warpgroup must lie between two
// pages, so that the last results have been read.
template <typename Mmas>
INLINE void multiply_page(const Shared& shared, u32 index, Mmas mmas) {
  const TileBarriers<1>& multiplied = shared.multiplied[warp_id() / 4];
  tcgen05_fence_after_sync();
  if (warp_id() % 4 == 0 && elect_one()) {
    mmas();
    tcgen05_commit(multiplied.of(index));
  }
  __syncwarp();
  multiplied.wait(index);
  __syncwarp();
  tcgen05_fence_after_sync();
}

INLINE void load_queries(BlockQueries&, Shared& shared, const bf16* queries, int count) {
  // All runs at once would take more registers than there are.
  constexpr int RUNS = HAS_ROPE_KEYS ? 6 : 4;
  const QueryPieces piece(queries, count);
#pragma unroll 1
  for (int first = 0; first < WIDTH / RUN; first += RUNS) {
    u32 operands[2 * RUNS][4];
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      set_a_fragments(operands + 2 * run, piece(0, first + run), piece(1, first + run));
    tmem_store_fragments(own_lanes(shared) + QUERIES_AT + 2 * first * TMEM_STEP_COLUMNS, operands);
  }
  tcgen05_fence_before_sync();
  named_barrier_sync<WARPGROUP>(AMONG_SCORERS);
}

INLINE void score_page(float (&scores)[PAGE_TOKENS / 2], const BlockQueries&, const Shared& shared, u32 index,
                       const auto&) {
  constexpr int LATENT_STEPS = KV_LORA_RANK / 16;
  const Stage& stage = shared.stages[index % STAGES];
  multiply_page(shared, index, [&] {
#pragma unroll
    for (int k = 0; k < WIDTH / 16; ++k) {
      const u64 keys = k < LATENT_STEPS ? qk_descriptor<KV_LORA_RANK>(shared_address(stage.latents), k)
                                        : qk_descriptor<QK_ROPE_HEAD_DIM>(shared_address(stage.keys), k - LATENT_STEPS);
      const u32 queries = shared.tmem + QUERIES_AT + TMEM_STEP_COLUMNS * k;
      tcgen05_mma_from_tmem<PAGE_TOKENS, false, BLOCK_QUERIES>(shared.tmem + SCORES_AT, queries,
                                                               from_wgmma_descriptor(keys), k > 0);
    }
  });
  read_tmem(scores, own_lanes(shared) + SCORES_AT);
  tcgen05_fence_before_sync();
}

INLINE void add_page(float (&sums)[COLUMNS / 2], const Shared& shared, u32 index, int warpgroup) {
  constexpr int AT_ONCE = 64;
  const Stage& stage = shared.stages[index % STAGES];
  const u32 partial_sums = PARTIAL_SUMS_AT + warpgroup * COLUMNS;
  multiply_page(shared, index, [&] {
#pragma unroll
    for (int k = 0; k < PAGE_TOKENS / 16; ++k) {
      const u32 columns = shared_address(stage.latents) + warpgroup * plane_bytes(COLUMNS, 8);
      const u64 values = from_wgmma_descriptor(v_descriptor<KV_LORA_RANK>(columns, k));
      const u64 probs = smem_descriptor(shared_address(stage.keys) + 32 * k);
      tcgen05_mma_n_major<BLOCK_QUERIES, COLUMNS>(shared.tmem + partial_sums, probs, values, k > 0);
    }
  });
  const float* by_query = shared.corrections[index % STAGES];
  const float corrections[] = {by_query[own_query(0)], by_query[own_query(1)]};
#pragma unroll
  for (int first = 0; first < COLUMNS / 2; first += AT_ONCE / 2) {
    float partial[AT_ONCE / 2];
    read_tmem(partial, own_lanes(shared) + partial_sums + 2 * first);
#pragma unroll
    for (int i = 0; i < AT_ONCE / 2; ++i) sums[first + i] = fmaf(sums[first + i], corrections[half_of(i)], partial[i]);
  }
  tcgen05_fence_before_sync();
}
