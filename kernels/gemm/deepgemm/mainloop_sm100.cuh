// The mainloop on the sm_100 family's tcgen05. One warp issues each stage's MMAs, into a ring of partial sums in tensor
// memory (TMEM). The math warps scale those into the registers that WGMMA would have filled, so the epilogue is shared.
#pragma once
#include "gemm/deepgemm/partials_sm100.cuh"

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
  partials.free();
}

struct Mainloop {
  Partials partials;

  static INLINE int token_warp() { return Partials::token_warp(); }

  // Each k-block has scales of its own, and so a fresh partial sum. A warp of padding only keeps the rings turning.
  INLINE void accumulate(Accumulators& sums, const WorkTile& work, Stages& stages, int warp) {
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
        partials.read([&](int i, float partial) {
          sums[i] += partial * (token_scales[i / 2 % 2] * weight_scales[2 * i / SCALE_RUN]);
        });
      }
      partials.release();
    }
  }
};
