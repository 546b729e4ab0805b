// The math (consumer) warps' mainloop on Hopper's WGMMA.
#pragma once
#include "gemm/deepgemm/block.cuh"

// The WGMMA descriptors of the ring's first stage, and the first of the thread's two tokens.
struct Operands {
  u64 input, weights;
  int token = threadIdx.x / 32 * 16 + lane_id() / 4;

  INLINE explicit Operands(int warpgroup) : input(at(warpgroup * 64 * BLOCK_K_BYTES)), weights(at(INPUT_BYTES)) {}

 private:
  static INLINE u64 at(int offset) {
    return k_major_descriptor(0) | settled(k_major_descriptor(shared_address(offset)));
  }
};

// The widest FP8 tile takes two passes over a stage, since partial sums and accumulators must both fit the registers.
constexpr int PASS_ROWS = FP8_INPUT && TILE_ROWS == 256 ? 128 : TILE_ROWS;

// The WGMMAs of one full stage. FP8 WGMMA adds with fewer bits than f32 has, and each k-block has scales of its own, so
// an FP8 pass has fresh partial sums, which it scales into the accumulators (promotion).
struct StageMma {
  const Stages stages;
  const u64 input, weights;
  float token_scales[2], weight_scales[TILE_ROWS / SCALE_RUN];
  float partial[PASS_ROWS / 2];

  // Shared memory answers slowly while WGMMA runs, so the scales are asked for first and used last.
  INLINE StageMma(const Operands& operands, const Stages& stages)
      : stages(stages),
        input(advance_descriptor(operands.input, stages.input())),
        weights(advance_descriptor(operands.weights, stages.input())) {
    if (!FP8_INPUT) return;
    const float* of_tokens = &shared_at<float>(stages.input_scales()) + operands.token;
    token_scales[0] = of_tokens[0], token_scales[1] = of_tokens[8];
#pragma unroll
    for (int run = 0; run < TILE_ROWS / SCALE_RUN; ++run) {
      weight_scales[run] = FORMAT == FP8_BLOCK ? shared_at<float>(stages.weight_scales() + 4 * run) : 1.0f;
    }
  }

  INLINE void begin(Accumulators& sums, int first_row = 0) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK_K_BYTES; k += 32) {
      if constexpr (FP8_INPUT) {
        wgmma_e4m3(partial, advance_descriptor(input, k), advance_descriptor(weights, first_row * BLOCK_K_BYTES + k),
                   k > 0);
      } else {
        wgmma_bf16(sums, advance_descriptor(input, k), advance_descriptor(weights, k), true);
      }
    }
    wgmma_commit();
  }

  // Waits for a pass and promotes its sums. `LATER` more passes have begun since.
  template <int LATER>
  INLINE void finish(Accumulators& sums, int first_row = 0) {
    wgmma_wait<LATER>();
    if (first_row + PASS_ROWS == TILE_ROWS) release(stages);
    if (!FP8_INPUT) return;
    fence_operands(partial), fence_operands(token_scales);
#pragma unroll
    for (int i = 0; i < PASS_ROWS / 2; ++i) {
      sums[first_row / 2 + i] +=
          partial[i] * (token_scales[i / 2 % 2] * weight_scales[(first_row + 2 * i) / SCALE_RUN]);
    }
  }
};

// Of two warpgroups, one multiplies while the other scales. One that is alone overlaps two k-blocks, if they fit.
INLINE void multiply(Accumulators& sums, const WorkTile& work, Stages& stages, int warpgroup) {
  constexpr bool OVERLAPS = MATH_THREADS == WARPGROUP && TILE_ROWS <= 128;
  const Operands operands(warpgroup);
  bool known_full = false;
  const auto next_stage = [&] {
    if (!known_full) stages.wait_until_full();
    StageMma mma(operands, stages);
    stages.advance();
    return mma;
  };
  int left = work.end_k_block - work.first_k_block;
  fence_operands(sums);
#pragma unroll 1
  for (; OVERLAPS && left >= 2; left -= 2) {
    StageMma first = next_stage();
    first.begin(sums);
    StageMma second = next_stage();
    second.begin(sums);
    first.finish<1>(sums);
    second.finish<0>(sums);
  }
#pragma unroll 1
  for (; left > 0; --left) {
    StageMma mma = next_stage();
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row += PASS_ROWS) {
      mma.begin(sums, row);
      // Asking now keeps the barrier's latency out of the gap between this k-block's WGMMA and the next's.
      if (row + PASS_ROWS == TILE_ROWS) known_full = stages.is_full();
      mma.finish<0>(sums, row);
    }
  }
  fence_operands(sums);
}

// A warpgroup that has only padding still releases each stage.
INLINE void skip_tile(const WorkTile& work, Stages& stages) {
#pragma unroll 1
  for (int k_block = work.first_k_block; k_block < work.end_k_block; ++k_block, stages.advance()) {
    stages.wait_until_full();
    release(stages);
  }
}

// The interface that `kernel.cuh` uses, which `mainloop_sm100.cuh` has too.
struct Mainloop {
  // Which 16 of a tile's tokens this warp takes.
  static INLINE int token_warp() { return warp_id(); }

  INLINE void accumulate(Accumulators& sums, const WorkTile& work, Stages& stages, int warp) {
    if (warp / 4 * 64 < work.tokens.count) {
      multiply(sums, work, stages, warp / 4);
    } else {
      skip_tile(work, stages);
    }
  }
};
