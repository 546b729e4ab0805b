// A persistent product on TMA: loader warps fill a ring of stages, and math warps multiply and store.
#pragma once
#include "gemm/deepgemm/load.cuh"
#include "gemm/deepgemm/split_k.cuh"
#include "gemm/deepgemm/store.cuh"
#if TENSOR_MEMORY
#include "gemm/deepgemm/tensor_memory.cuh"
#else
#include "gemm/deepgemm/multiply.cuh"
#endif

// Row scales are first needed when the sums are done, and by then there is nothing to hide their latency.
INLINE void prefetch_row_scales(const Gemm& product, const Job& job) {
  const int row = product.weight_row(job.column_tile, 8 * lane_id() % TILE_ROWS);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(product.row_scales(job.tokens.group, row)));
}

INLINE void compute(const TensorMap& output_map, const Gemm& product, const Tokens& tokens, Stages stages,
                    Multiplier multiplier) {
  const int warp = multiplier.token_warp();
  pdl_wait();
  for_each_job(product, tokens, [&](const Job& job) {
    if (FORMAT == FP8_ROW) prefetch_row_scales(product, job);
    Sums sums = {};
    multiplier.add_products(sums, job, stages, warp);
    const Writer writer{output_map, product, warp, job.tokens.first + 16 * warp, job.tokens.count - 16 * warp};
    if (SPLIT_K > 1 ? add_parts(sums, warp, writer.count > 0) : writer.count > 0) writer.write(sums, tokens, job);
  });
  wait_for_stores<0>();
}

// With a SPLIT_K the ring is overwritten by the parts, so the grid must have a cluster for every tile.
INLINE void run(const TensorMap& input_map, const TensorMap& weight_map, const TensorMap& output_map,
                const Gemm& product, const Tokens& tokens) {
  pdl_launch_dependents();
  const Stages stages{{settled(shared_address(BARRIERS_AT))}};
  if (threadIdx.x == 0) {
    prefetch_map(weight_map), prefetch_map(input_map), prefetch_map(output_map);
    stages.init(LOADER_ARRIVALS, READER_ARRIVALS);
    for (int warp = 0; SPLIT_K > 1 && warp < MATH_WARPS; ++warp) inbox_barrier(warp).init(1);
    publish_barriers();
  }
  CLUSTER > 1 ? meet_cluster() : __syncthreads();

#if TENSOR_MEMORY
  const Partials partials = make_partials();
  if (warp_id() >= ISSUING_WARP) {
    if (TRADES_REGISTERS) shrink_registers<40>();
    if (warp_id() == ISSUING_WARP) issue_products(product, tokens, stages, partials);
  } else if (warp_id() >= MATH_WARPS) {
    if (TRADES_REGISTERS) shrink_registers<56>();
    load(input_map, weight_map, product, tokens, stages);
  } else {
    if (TRADES_REGISTERS) grow_registers<MATH_WARPS == 8 ? 208 : 232>();
    compute(output_map, product, tokens, stages, Multiplier{partials});
  }
#else
  if (warp_id() >= MATH_WARPS) {
    if (TRADES_REGISTERS) shrink_registers<56>();
    load(input_map, weight_map, product, tokens, stages);
  } else {
    if (TRADES_REGISTERS) grow_registers<224>();
    compute(output_map, product, tokens, stages, Multiplier{});
  }
#endif
}
