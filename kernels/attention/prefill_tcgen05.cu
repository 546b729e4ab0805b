// Causal paged prefill attention for GQA and MLA on the sm_100 family's tcgen05.
// Constants: those of `prefill_tiles.cuh`.
//
// One warp loads, one issues the MMAs, and eight do the softmax, in the registers' layout of the other prefill kernels.
// Q, S, P and one tile's P V lie in tensor memory (TMEM). While a tile's softmax runs, the tensor cores do the P V of
// the tile before and the Q K^T of the tile after. The running sums stay in registers, so TMEM is never rescaled.
#include "attention/prefill_tiles.cuh"
#include "common/tmem_operands.cuh"
#include "common/wgmma.cuh"

constexpr int MATH_WARPS = 8;
constexpr int LOADING_WARP = MATH_WARPS;
constexpr int ISSUING_WARP = MATH_WARPS + 1;

// Columns of TMEM.
constexpr int SCORES_AT = 0;
constexpr int PARTIAL_SUMS_AT = SCORES_AT + TILE_KEYS;
constexpr int PROBS_AT = PARTIAL_SUMS_AT + HEAD_DIM;
constexpr int QUERIES_AT = PROBS_AT + TILE_KEYS / 2;
static_assert(QUERIES_AT + QUERY_DIM / 2 <= TMEM_COLUMNS);

// One of the two GEMMs. It is full when the math warps have read its last result and written its operand, and empty
// when its MMAs have ended.
struct Gemm : Ring<1> {
  INLINE void request() {
    tcgen05_fence_before_sync();
    __syncwarp();
    if (lane_id() == 0) full().arrive();
    advance();
  }

  INLINE void wait_for_result() const {
    wait_until_empty();
    __syncwarp();
    tcgen05_fence_after_sync();
  }

  // Once requested, one thread issues `mmas`, whose end also frees the tile that they read.
  template <typename Mmas>
  INLINE void issue(Ring<STAGES>& tile, Mmas mmas) {
    tile.wait_until_full();
    wait_until_full();
    tcgen05_fence_after_sync();
    if (elect_one()) {
      mmas();
      tcgen05_commit(empty());
      tcgen05_commit(tile.empty());
    }
    __syncwarp();
    tile.advance();
    advance();
  }
};

INLINE void issue_jobs(const PrefillParams& prefill, Tiles tiles, Gemm qk, Gemm pv, u32 tmem) {
  const auto qk_mmas = [&] {
#pragma unroll
    for (int k = 0; k < QUERY_DIM / 16; ++k) {
      const u64 keys = from_wgmma_descriptor(tiles.key_descriptor(k));
      const u32 queries = tmem + QUERIES_AT + TMEM_STEP_COLUMNS * k;
      tcgen05_mma_from_tmem<TILE_KEYS, false>(tmem + SCORES_AT, queries, keys, k > 0);
    }
  };
  const auto pv_mmas = [&] {
#pragma unroll
    for (int k = 0; k < TILE_KEYS / 16; ++k) {
      const u64 values = from_wgmma_descriptor(v_descriptor<HEAD_DIM>(tiles.value_plane(), k));
      const u32 probs = tmem + PROBS_AT + TMEM_STEP_COLUMNS * k;
      tcgen05_mma_from_tmem<HEAD_DIM, true>(tmem + PARTIAL_SUMS_AT, probs, values, k > 0);
    }
  };
  for (int number = prefill.first_jobs[blockIdx.x]; number >= 0;) {
    const Job job(prefill, number);
    qk.issue(tiles.keys, qk_mmas);
#pragma unroll 1
    for (int next_key = TILE_KEYS; next_key < job.tile.keys; next_key += TILE_KEYS) {
      qk.issue(tiles.keys, qk_mmas);
      pv.issue(tiles.values, pv_mmas);
    }
    pv.issue(tiles.values, pv_mmas);
    number = job.next;
  }
  // The math warps' last request says that they have read everything.
  pv.wait_until_full();
  __syncwarp();
  tcgen05_fence_after_sync();
  tmem_dealloc(tmem);
}

// Adds a tile's P V to the sums, with that tile's `correction` of them.
INLINE void add_partial_sums(float (&sums)[HEAD_DIM / 2], const float (&correction)[2], const Gemm& pv, u32 rows) {
  float partial[HEAD_DIM / 2];
  pv.wait_for_result();
  read_tmem(partial, rows + PARTIAL_SUMS_AT);
#pragma unroll
  for (int i = 0; i < HEAD_DIM / 2; ++i) sums[i] = fmaf(sums[i], correction[half_of(i)], partial[i]);
}

INLINE void attend_jobs(const BatchParams& batch, const PrefillParams& prefill, Gemm qk, Gemm pv, u32 tmem) {
  // Of the 32 lanes that a warp reaches, each warpgroup has one half. No row meets another, so their order is free.
  const u32 rows = tmem + tmem_address(warp_id() % 4 * 32 + warp_id() / 4 * 16, 0);
  const auto begin = [&](const Job& job) {
    JobQueries raw;
    u32 query[QUERY_DIM / 16][4];
    load_queries(raw, batch, prefill, job);
    raw.rotate_into(query);
    tmem_store_fragments(rows + QUERIES_AT, query);
    qk.request();
  };
  begin(Job(prefill, prefill.first_jobs[blockIdx.x]));
  for (int number = prefill.first_jobs[blockIdx.x]; number >= 0;) {
    const Job job(prefill, number);
    number = job.next;
    if (number >= 0) prefetch_queries(prefill, Job(prefill, number));
    AttentionState attention(prefill, job);
    float correction[2];
#pragma unroll 1
    for (int first_key = 0; first_key < job.tile.keys; first_key += TILE_KEYS) {
      float scores[TILE_KEYS / 2];
      u32 probs[TILE_KEYS / 16][4];
      qk.wait_for_result();
      read_tmem(scores, rows + SCORES_AT);
      if (first_key + TILE_KEYS < job.tile.keys) qk.request();
      attention.update(scores, first_key, prefill.scale);
      pack_probs(probs, scores);
      if (first_key > 0) add_partial_sums(attention.sums, correction, pv, rows);
      correction[0] = attention.softmax.correction[0], correction[1] = attention.softmax.correction[1];
      tmem_store_fragments(rows + PROBS_AT, probs);
      pv.request();
    }
    if (number >= 0) begin(Job(prefill, number));
    add_partial_sums(attention.sums, correction, pv, rows);
    attention.store(prefill, job);
  }
  pv.request();
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    prefill_tcgen05(BatchParams batch, PrefillParams prefill) {
  extern __shared__ __align__(1024) u8 shared[];
  const Tiles tiles(shared_address(shared));
  const Gemm qk{{tiles.values.barriers + Ring<STAGES>::BYTES}}, pv{{qk.barriers + Gemm::BYTES}};
  const u32 tmem_slot = pv.barriers + Gemm::BYTES;
  if (warp_id() == ISSUING_WARP) tmem_alloc(tmem_slot);
  if (threadIdx.x == 0) {
    tiles.keys.init(TILE_PAGES, 1);
    tiles.values.init(TILE_PAGES, 1);
    qk.init(MATH_WARPS, 1);
    pv.init(MATH_WARPS, 1);
    fence_mbarrier_init();
  }
  tcgen05_fence_before_sync();
  __syncthreads();
  tcgen05_fence_after_sync();
  const u32 tmem = *reinterpret_cast<const u32*>(shared + (tmem_slot - tiles.start));
  // Not before: a dependent block that took this SM's tensor memory first would wait for ever.
  pdl_launch_dependents();
  pdl_wait();
  if (warp_id() >= MATH_WARPS) {
    warpgroup_reg_dealloc<56>();
    if (warp_id() == LOADING_WARP && lane_id() < TILE_PAGES) load_jobs(batch, prefill, tiles);
    if (warp_id() == ISSUING_WARP) issue_jobs(prefill, tiles, qk, pv, tmem);
  } else {
    warpgroup_reg_alloc<224>();
    attend_jobs(batch, prefill, qk, pv, tmem);
  }
}
