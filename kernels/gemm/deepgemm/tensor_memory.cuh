// The main loop on the sm_100 family. One warp starts each stage's products, into a ring of partial sums in tensor
// memory. The math warps scale those into the registers that WGMMA would have filled, so all that follows is shared.
#pragma once
#include "common/tcgen05.cuh"
#include "gemm/deepgemm/block.cuh"

// Blocks of two clusters, each holding the tensor memory that the other's partner waits for, would wait for ever.
static_assert(SHARED_BYTES > 113 * 1024, "two blocks must not fit one SM");

constexpr int PARTIALS = lesser(TENSOR_COLUMNS / TILE_ROWS, 4);
constexpr int TENSOR_START_AT = PARTIALS_AT + Ring<PARTIALS>::BYTES;
static_assert(TENSOR_START_AT + sizeof(u32) <= SHARED_BYTES);

struct Partials : Ring<PARTIALS> {
  u32 start;

  INLINE u32 at(int lane, int column) const { return start + tensor_address(lane, stage * TILE_ROWS + column); }
};

// Every thread of the block calls this once.
INLINE Partials make_partials() {
  const Ring<PARTIALS> ring{shared_address(PARTIALS_AT)};
  if (warp_id() == ISSUING_WARP) {
    take_tensor_memory(shared_address(TENSOR_START_AT));
    if (lane_id() == 0) ring.init(1, MATH_WARPS), publish_barriers();
  }
  publish_tensor_work();
  __syncthreads();
  follow_tensor_work();
  return {ring, settled(shared_at<u32>(TENSOR_START_AT))};
}

INLINE void issue_products(const Gemm& product, const Tokens& tokens, Stages stages, Partials partials) {
  pdl_wait();
  for_each_job(product, tokens, [&](const Job& job) {
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step, stages.advance(), partials.advance()) {
      partials.wait_until_empty();
      stages.wait_until_full();
      // Gathered rows are ordinary writes.
      if (GATHERS) publish_shared();
      follow_tensor_work();
      if (elect_one()) {
        const u64 input = operand_descriptor(shared_address(stages.input()));
        const u64 weights = operand_descriptor(shared_address(stages.weights()));
#pragma unroll
        for (int k = 0; k < STEP_BYTES; k += 32) {
          start_product<16 * MATH_WARPS, TILE_ROWS, FP8_INPUT>(partials.at(0, 0), advanced(input, k),
                                                               advanced(weights, k), k > 0);
        }
        arrive_after_products(partials.full());
      }
      __syncwarp();
    }
  });
  // Once round the ring, by when every partial sum has been read.
  for (int i = 0; i < PARTIALS; ++i, partials.advance()) partials.wait_until_empty();
  __syncwarp();
  follow_tensor_work();
  free_tensor_memory(partials.start);
}

struct Multiplier {
  Partials partials;

  // Which 16 of a tile's tokens this warp takes. Of the 32 lanes that it reaches, each warpgroup reads one half.
  static INLINE int token_warp() { return MATH_WARPS == 4 ? warp_id() : warp_id() % 4 * 2 + warp_id() / 4; }

  // Each step has scales of its own, and so a fresh partial sum. A warp of padding only keeps the rings turning.
  INLINE void add_products(Sums& sums, const Job& job, Stages& stages, int warp) {
    const int lane = warp_id() % 4 * 32 + warp_id() / 4 * 16, token = 16 * warp + lane_id() / 4;
    const bool has_tokens = 16 * warp < job.tokens.count;
#pragma unroll 1
    for (int step = job.first_step; step < job.end_step; ++step, stages.advance(), partials.advance()) {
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
      // The products have now read the stage too.
      partials.wait_until_full();
      __syncwarp();
      follow_tensor_work();
      release(stages);
      __syncwarp();
      if (has_tokens) {
#pragma unroll
        for (int row = 0; row < TILE_ROWS; row += 32) {
          float partial[16];
          read_tensor_memory(partials.at(lane, row), partial);
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            sums[row / 2 + i] += partial[i] * (token_scales[i / 2 % 2] * weight_scales[row / SCALE_RUN]);
          }
        }
      }
      publish_tensor_work();
      __syncwarp();
      if (lane_id() == 0) partials.empty().arrive();
    }
  }
};
