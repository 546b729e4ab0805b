// The mainloop on the sm_100 family's tcgen05. One warp issues each stage's MMAs, into a ring of partial sums in tensor
// memory (TMEM). The math warps scale those into the registers that WGMMA would have filled, so the epilogue is shared.
#pragma once
#include "common/tcgen05.cuh"
#include "gemm/deepgemm/block.cuh"

// Blocks of two clusters, each holding the tensor memory that the other's partner waits for, would wait for ever.
static_assert(SHARED_BYTES > 113 * 1024, "two blocks must not fit one SM");

constexpr int PARTIALS = lesser(TMEM_COLUMNS / TILE_ROWS, 4);
// The reads of tensor memory that share one wait. Each takes 32 rows, and 16 registers.
constexpr int LOADS_IN_FLIGHT = TILE_ROWS % 128 == 0 ? 4 : TILE_ROWS % 96 == 0 ? 3 : TILE_ROWS % 64 == 0 ? 2 : 1;
constexpr int TMEM_START_AT = PARTIALS_AT + Ring<PARTIALS>::BYTES;
static_assert(TMEM_START_AT + sizeof(u32) <= SHARED_BYTES);

struct Partials : Ring<PARTIALS> {
  u32 start;

  INLINE u32 at(int lane, int column) const { return start + tmem_address(lane, stage * TILE_ROWS + column); }
};

// Every thread of the block calls this once.
INLINE Partials make_partials() {
  const Ring<PARTIALS> ring{shared_address(PARTIALS_AT)};
  if (warp_id() == ISSUING_WARP) {
    tmem_alloc(shared_address(TMEM_START_AT));
    if (lane_id() == 0) ring.init(1, MATH_WARPS), fence_mbarrier_init();
  }
  tcgen05_fence_before_sync();
  __syncthreads();
  tcgen05_fence_after_sync();
  return {ring, settled(shared_at<u32>(TMEM_START_AT))};
}

INLINE void issue_mmas(const GemmParams& gemm, const TokenParams& tokens, Stages stages, Partials partials) {
  pdl_wait();
  for_each_work_tile(gemm, tokens, [&](const WorkTile& work) {
#pragma unroll 1
    for (int k_block = work.first_k_block; k_block < work.end_k_block;
         ++k_block, stages.advance(), partials.advance()) {
      partials.wait_until_empty();
      stages.wait_until_full();
      // `cp.async` writes the gathered rows, so the MMA needs a proxy fence to see them.
      if (GATHERS) fence_proxy_async();
      tcgen05_fence_after_sync();
      if (elect_one()) {
        const u64 input = smem_descriptor(shared_address(stages.input()));
        const u64 weights = smem_descriptor(shared_address(stages.weights()));
#pragma unroll
        for (int k = 0; k < BLOCK_K_BYTES; k += 32) {
          tcgen05_mma<16 * MATH_WARPS, TILE_ROWS, FP8_INPUT>(partials.at(0, 0), advance_descriptor(input, k),
                                                             advance_descriptor(weights, k), k > 0);
        }
        tcgen05_commit(partials.full());
      }
      __syncwarp();
    }
  });
  // Goes once round the ring, so that every partial sum has been read before its memory is freed.
  for (int i = 0; i < PARTIALS; ++i, partials.advance()) partials.wait_until_empty();
  __syncwarp();
  tcgen05_fence_after_sync();
  tmem_dealloc(partials.start);
}

struct Mainloop {
  Partials partials;

  // Which 16 of a tile's tokens this warp takes. Of the 32 lanes that it reaches, each warpgroup reads one half.
  static INLINE int token_warp() { return MATH_WARPS == 4 ? warp_id() : warp_id() % 4 * 2 + warp_id() / 4; }

  // Each k-block has scales of its own, and so a fresh partial sum. A warp of padding only keeps the rings turning.
  INLINE void accumulate(Accumulators& sums, const WorkTile& work, Stages& stages, int warp) {
    const int lane = warp_id() % 4 * 32 + warp_id() / 4 * 16;
    const int token = 16 * warp + lane_id() / 4;
    const bool has_tokens = 16 * warp < work.tokens.count;
#pragma unroll 1
    for (int k_block = work.first_k_block; k_block < work.end_k_block;
         ++k_block, stages.advance(), partials.advance()) {
      stages.wait_until_full();
      float token_scales[2], weight_scales[TILE_ROWS / SCALE_RUN];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        token_scales[r] = FP8_INPUT ? shared_at<float>(stages.input_scales() + 4 * (token + 8 * r)) : 1.0f;
      }
#pragma unroll
      for (int run = 0; run < TILE_ROWS / SCALE_RUN; ++run) {
        weight_scales[run] = FORMAT == FP8_BLOCK ? shared_at<float>(stages.weight_scales() + 4 * run) : 1.0f;
      }
      // Once the partial sum is whole, the MMAs have read the stage, which can be released.
      partials.wait_until_full();
      __syncwarp();
      tcgen05_fence_after_sync();
      release(stages);
      __syncwarp();
      if (has_tokens) {
#pragma unroll
        for (int first = 0; first < TILE_ROWS; first += 32 * LOADS_IN_FLIGHT) {
          float partial[LOADS_IN_FLIGHT][16];
#pragma unroll
          for (int load = 0; load < LOADS_IN_FLIGHT; ++load)
            tmem_load(partials.at(lane, first + 32 * load), partial[load]);
          tmem_wait(partial);
#pragma unroll
          for (int i = 0; i < 16 * LOADS_IN_FLIGHT; ++i) {
            const float scale = token_scales[i / 2 % 2] * weight_scales[(first + i / 16 * 32) / SCALE_RUN];
            sums[first / 2 + i] += partial[i / 16][i % 16] * scale;
          }
        }
      }
      tcgen05_fence_before_sync();
      __syncwarp();
      if (lane_id() == 0) partials.empty().arrive();
    }
  }
};
