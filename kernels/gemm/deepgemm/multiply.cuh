// The math warps' main loop on Hopper.
#pragma once
#include "gemm/deepgemm/block.cuh"

// Those of the ring's first stage, and the first of the thread's two tokens.
struct Operands {
  u64 input, weights;
  int token = threadIdx.x / 32 * 16 + lane_id() / 4;

  INLINE explicit Operands(int warpgroup) : input(at(warpgroup * 64 * STEP_BYTES)), weights(at(INPUT_BYTES)) {}

 private:
  static INLINE u64 at(int offset) { return k_major(0) | settled(k_major(shared_address(offset))); }
};

// The widest FP8 tile takes two passes over a stage, since both kinds of sum must fit the registers.
constexpr int PASS_ROWS = FP8_INPUT && TILE_ROWS == 256 ? 128 : TILE_ROWS;

// The products of one full stage. FP8 WGMMA adds with fewer bits than f32 has, and each step has scales of its own, so
// there a pass has fresh partial sums, which it scales into the real ones.
struct Step {
  const Stages stages;
  const u64 input, weights;
  float token_scales[2], weight_scales[TILE_ROWS / SCALE_RUN];
  float partial[PASS_ROWS / 2];

  // Shared memory answers slowly while WGMMA runs, so the scales are asked for first and used last.
  INLINE Step(const Operands& operands, const Stages& stages)
      : stages(stages),
        input(advanced(operands.input, stages.input())),
        weights(advanced(operands.weights, stages.input())) {
    if (!FP8_INPUT) return;
    const float* of_tokens = &shared_at<float>(stages.input_scales()) + operands.token;
    token_scales[0] = of_tokens[0], token_scales[1] = of_tokens[8];
#pragma unroll
    for (int run = 0; run < TILE_ROWS / SCALE_RUN; ++run) {
      weight_scales[run] = FORMAT == FP8_BLOCK ? shared_at<float>(stages.weight_scales() + 4 * run) : 1.0f;
    }
  }

  INLINE void begin(Sums& sums, int first_row = 0) {
    begin_products();
#pragma unroll
    for (int k = 0; k < STEP_BYTES; k += 32) {
      if constexpr (FP8_INPUT) {
        wgmma_e4m3(partial, advanced(input, k), advanced(weights, first_row * STEP_BYTES + k), k > 0);
      } else {
        wgmma_bf16(sums, advanced(input, k), advanced(weights, k), true);
      }
    }
    commit_products();
  }

  // `LATER` passes have begun since this one.
  template <int LATER>
  INLINE void finish(Sums& sums, int first_row = 0) {
    wait_for_products<LATER>();
    if (first_row + PASS_ROWS == TILE_ROWS) release(stages);
    if (!FP8_INPUT) return;
    pin(partial), pin(token_scales);
#pragma unroll
    for (int i = 0; i < PASS_ROWS / 2; ++i) {
      sums[first_row / 2 + i] +=
          partial[i] * (token_scales[i / 2 % 2] * weight_scales[(first_row + 2 * i) / SCALE_RUN]);
    }
  }
};

// Of two warpgroups, one multiplies while the other scales. One that is alone overlaps two steps, if they fit.
INLINE void multiply(Sums& sums, const Job& job, Stages& stages, int warpgroup) {
  constexpr bool OVERLAPS = MATH_THREADS == WARPGROUP && TILE_ROWS <= 128;
  const Operands operands(warpgroup);
  bool known_full = false;
  const auto next_step = [&] {
    if (!known_full) stages.wait_until_full();
    Step step(operands, stages);
    stages.advance();
    return step;
  };
  int left = job.end_step - job.first_step;
  pin(sums);
#pragma unroll 1
  for (; OVERLAPS && left >= 2; left -= 2) {
    Step first = next_step();
    first.begin(sums);
    Step second = next_step();
    second.begin(sums);
    first.finish<1>(sums);
    second.finish<0>(sums);
  }
#pragma unroll 1
  for (; left > 0; --left) {
    Step step = next_step();
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row += PASS_ROWS) {
      step.begin(sums, row);
      // Asking now keeps the barrier's latency out of the gap between this step's WGMMA and the next's.
      if (row + PASS_ROWS == TILE_ROWS) known_full = stages.is_full();
      step.finish<0>(sums, row);
    }
  }
  pin(sums);
}

// For a warpgroup that has only padding.
INLINE void pass_over(const Job& job, Stages& stages) {
#pragma unroll 1
  for (int step = job.first_step; step < job.end_step; ++step, stages.advance()) {
    stages.wait_until_full();
    release(stages);
  }
}

// What `roles.cuh` asks of either kind of tensor cores.
struct Multiplier {
  // Which 16 of a tile's tokens this warp takes.
  static INLINE int token_warp() { return warp_id(); }

  INLINE void add_products(Sums& sums, const Job& job, Stages& stages, int warp) {
    if (warp / 4 * 64 < job.tokens.count) {
      multiply(sums, job, stages, warp / 4);
    } else {
      pass_over(job, stages);
    }
  }
};
