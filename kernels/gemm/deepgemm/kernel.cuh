// A persistent, warp-specialised GEMM: loader warps fill a ring of stages by TMA, and math warps multiply and store.
#pragma once
#include "gemm/deepgemm/load.cuh"
#include "gemm/deepgemm/split_k.cuh"
#include "gemm/deepgemm/epilogue.cuh"
#if HAS_TCGEN05
#include "gemm/deepgemm/mainloop_sm100.cuh"
#include "gemm/deepgemm/block_scaled_sm100.cuh"
#else
#include "gemm/deepgemm/mainloop_sm90.cuh"
#include "gemm/deepgemm/four_bit_sm90.cuh"
#endif

// Row scales are first needed when the sums are done, and by then there is nothing to hide their latency.
INLINE void prefetch_row_scales(const GemmParams& gemm, const WorkTile& work) {
  const int row = gemm.weight_row(work.column_tile, 8 * lane_id() % TILE_ROWS);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(gemm.row_scales(work.tokens.expert, row)));
}

template <typename Mainloop>
INLINE void compute(const TensorMap& output_map, const GemmParams& gemm, const TokenParams& tokens, Stages stages,
                    Mainloop mainloop) {
  const int warp = mainloop.token_warp();
  pdl_wait();
  for_each_work_tile(gemm, tokens, [&](const WorkTile& work) {
    if (HAS_ROW_SCALES) prefetch_row_scales(gemm, work);
    Accumulators sums = {};
    mainloop.accumulate(sums, work, stages, warp);
    const Epilogue epilogue{output_map, gemm, warp, work.tokens.first + 16 * warp, work.tokens.count - 16 * warp};
    if (SPLIT_K > 1 ? reduce_split_k(sums, warp, epilogue.count > 0) : epilogue.count > 0)
      epilogue.write(sums, tokens, work);
  });
  tma_store_wait<0>();
}

// Split-K overwrites the ring with the partial sums, so its grid must have a cluster for every tile.
INLINE void run(const TensorMap& input_map, const TensorMap& weight_map, const TensorMap& output_map,
                const GemmParams& gemm, const TokenParams& tokens) {
  if (!HAS_TCGEN05) pdl_launch_dependents();
  const Stages stages{{settled(shared_address(BARRIERS_AT))}};
  if (threadIdx.x == 0) {
    prefetch_tensor_map(weight_map), prefetch_tensor_map(input_map), prefetch_tensor_map(output_map);
    stages.init(LOADER_ARRIVALS, READER_ARRIVALS);
    stages.code_slots.init(1, READER_ARRIVALS);
    for (int warp = 0; SPLIT_K > 1 && warp < MATH_WARPS; ++warp) inbox_barrier(warp).init(1);
    fence_mbarrier_init();
  }
  CLUSTER > 1 ? cluster_sync() : __syncthreads();

#if HAS_TCGEN05
  const Partials partials = make_partials();
  // No sooner: a block of the next kernel that took this SM's tensor memory first would wait for ever.
  pdl_launch_dependents();
  if (warp_id() >= ISSUING_WARP) {
    if (REALLOCATES_REGISTERS) warpgroup_reg_dealloc<40>();
    if (warp_id() != ISSUING_WARP) return;
    BLOCK_SCALED ? issue_block_scaled_mmas(gemm, tokens, stages, partials) : issue_mmas(gemm, tokens, stages, partials);
  } else if (warp_id() >= MATH_WARPS) {
    if (REALLOCATES_REGISTERS) warpgroup_reg_dealloc<56>();
    if constexpr (FP4_WEIGHTS) {
      load<Fp4WeightLoader>(input_map, weight_map, gemm, tokens, stages);
    } else {
      load(input_map, weight_map, gemm, tokens, stages);
    }
  } else {
    if (REALLOCATES_REGISTERS) warpgroup_reg_alloc<MATH_WARPS == 8 ? 208 : 232>();
    if constexpr (BLOCK_SCALED) {
      compute(output_map, gemm, tokens, stages, BlockScaledMainloop{partials});
    } else {
      compute(output_map, gemm, tokens, stages, Mainloop{partials});
    }
  }
#else
  if (warp_id() >= MATH_WARPS) {
    if (REALLOCATES_REGISTERS) warpgroup_reg_dealloc<56>();
    if constexpr (WIDENS) {
      load<CodeLoader>(input_map, weight_map, gemm, tokens, stages);
    } else {
      load(input_map, weight_map, gemm, tokens, stages);
    }
  } else {
    if (REALLOCATES_REGISTERS) warpgroup_reg_alloc<224>();
    if constexpr (WIDENS) {
      compute_four_bit(gemm, tokens, stages);
    } else {
      compute(output_map, gemm, tokens, stages, Mainloop{});
    }
  }
#endif
}
