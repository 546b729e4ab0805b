// A product on `cp.async` and `mma.sync`. A block computes one tile; all of its threads both load and multiply.
#pragma once
#include "gemm/cutlass/load.cuh"
#include "gemm/cutlass/multiply.cuh"
#include "gemm/cutlass/store.cuh"

INLINE void run(const Gemm& product, const Tokens& tokens) {
  pdl_launch_dependents();
  if (GROUPED) pdl_wait();
  const int token_tiles = tokens.tile_count();
  if (blockIdx.x >= token_tiles * product.column_tiles()) return;
  const auto [token_tile, column_tile] = banded_order(blockIdx.x, 16, token_tiles, product.column_tiles());
  const Job job{tokens.tile(token_tile), column_tile};

  const WeightLoader weights{product, job};
  for (int step = 0; step < min(STAGES - 1, product.steps); ++step) weights.load(stages[step], step);
  if (!GROUPED) pdl_wait();
  const InputLoader input(product, tokens, job.tokens);
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < product.steps) input.load(stages[step], step);
    commit_copies();
  }

  Sums sums = {};
  for (u32 step = 0; step < product.steps; ++step) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    // Every warp has now left the stage of the step before.
    if (const u32 ahead = step + STAGES - 1; ahead < product.steps) {
      weights.load(stages[ahead % STAGES], ahead);
      input.load(stages[ahead % STAGES], ahead);
    }
    commit_copies();
    add_stage(sums, stages[step % STAGES]);
  }
  Writer{product, tokens, job}.write(sums);
}
