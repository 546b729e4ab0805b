// A multistage GEMM on `cp.async` and `mma.sync`. A block computes one tile; all its threads both load and multiply.
#pragma once
#include "gemm/cutlass/load.cuh"
#include "gemm/cutlass/mma.cuh"
#include "gemm/cutlass/epilogue.cuh"

INLINE void run(const GemmParams& gemm, const TokenParams& tokens) {
  pdl_launch_dependents();
  if (GROUPED) pdl_wait();
  const int token_tiles = tokens.tile_count();
  if (blockIdx.x >= token_tiles * gemm.column_tiles()) return;
  const auto [token_tile, column_tile] = swizzled_tile_order(blockIdx.x, 16, token_tiles, gemm.column_tiles());
  const WorkTile work{tokens.tile(token_tile), column_tile};

  const WeightLoader weights{gemm, work};
  for (int k_block = 0; k_block < min(STAGES - 1, gemm.k_blocks); ++k_block) weights.load(stages[k_block], k_block);
  if (!GROUPED) pdl_wait();
  const InputLoader input(gemm, tokens, work.tokens);
  for (int k_block = 0; k_block < STAGES - 1; ++k_block) {
    if (k_block < gemm.k_blocks) input.load(stages[k_block], k_block);
    cp_async_commit();
  }

  Accumulators sums = {};
  for (u32 k_block = 0; k_block < gemm.k_blocks; ++k_block) {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    // Every warp has now left the stage of the k-block before.
    if (const u32 ahead = k_block + STAGES - 1; ahead < gemm.k_blocks) {
      weights.load(stages[ahead % STAGES], ahead);
      input.load(stages[ahead % STAGES], ahead);
    }
    cp_async_commit();
    add_stage(sums, stages[k_block % STAGES], k_block);
  }
  Epilogue{gemm, tokens, work}.write(sums);
}
