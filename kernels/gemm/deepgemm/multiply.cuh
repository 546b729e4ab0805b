// The math warps' main loop. A thread's sums are laid out as `common/wgmma.cuh` says.
#pragma once
#include "gemm/deepgemm/block.cuh"

using Sums = float[TILE_ROWS / 2];

// On a stage's `empty` barrier: every warp that reads what this block loads.
constexpr int READER_ARRIVALS = MATH_WARPS * CLUSTER;

INLINE void release(const Stages& stages) {
  if (CLUSTER == 1 && lane_id() == 0) stages.empty().arrive();
  if (CLUSTER > 1 && lane_id() < CLUSTER) stages.empty().arrive_in_block(lane_id());
}

// Those of the ring's first stage.
struct Operands {
  u64 input, weights;

  INLINE explicit Operands(int warpgroup) : input(at(warpgroup * 64 * STEP_BYTES)), weights(at(INPUT_BYTES)) {}

 private:
  static INLINE u64 at(int offset) { return k_major(0) | settled(k_major(shared_address(offset))); }
};

// The widest FP8 tile takes two passes over a stage, since both kinds of sum must fit the registers.
constexpr int PASS_ROWS = FP8_INPUT && TILE_ROWS == 256 ? 128 : TILE_ROWS;

// One stage times some of its rows. FP8 WGMMA adds with fewer bits than f32 has, and each step has scales of its own,
// so there a pass has fresh partial sums, which it scales into the real ones.
struct Pass {
  const Stages stages;
  const int first_row;
  float partial[PASS_ROWS / 2];
  float scales[PASS_ROWS / SCALE_RUN][2];

  INLINE Pass(Sums& sums, const Operands& operands, const Stages& stages, int first_row = 0)
      : stages(stages), first_row(first_row) {
    const u64 input = advanced(operands.input, stages.input());
    const u64 weights = advanced(operands.weights, stages.input() + first_row * STEP_BYTES);
    if (first_row == 0) stages.wait_until_full();
    begin_products();
#pragma unroll
    for (int k = 0; k < STEP_BYTES; k += 32) {
      if constexpr (FP8_INPUT) {
        wgmma_e4m3(partial, advanced(input, k), advanced(weights, k), k > 0);
      } else {
        wgmma_bf16(sums, advanced(input, k), advanced(weights, k), true);
      }
    }
    commit_products();
    if (FP8_INPUT) read_scales();
  }

  // `LATER` passes have begun since this one.
  template <int LATER>
  INLINE void finish(Sums& sums) {
    wait_for_products<LATER>();
    if (first_row + PASS_ROWS == TILE_ROWS) release(stages);
    if (!FP8_INPUT) return;
    pin(partial);
#pragma unroll
    for (int i = 0; i < PASS_ROWS / 2; ++i) {
      sums[first_row / 2 + i] += partial[i] * scales[2 * i / SCALE_RUN][i / 2 % 2];
    }
  }

 private:
  INLINE void read_scales() {
    const float* of_tokens = &shared_at<float>(stages.input_scales()) + threadIdx.x / 32 * 16 + lane_id() / 4;
    const float* of_weights = &shared_at<float>(stages.weight_scales()) + first_row / SCALE_RUN;
#pragma unroll
    for (int run = 0; run < PASS_ROWS / SCALE_RUN; ++run) {
      const float of_run = FORMAT == FP8_BLOCK ? of_weights[run] : 1.0f;
      scales[run][0] = of_tokens[0] * of_run, scales[run][1] = of_tokens[8] * of_run;
      pin(scales[run]);
    }
  }
};

// Of two warpgroups, one multiplies while the other scales. One that is alone overlaps two steps, if they fit.
INLINE void multiply(Sums& sums, const Job& job, Stages& stages, int warpgroup) {
  constexpr bool OVERLAPS = MATH_THREADS == WARPGROUP && TILE_ROWS <= 128 && !(TRIAL & 2);
  const Operands operands(warpgroup);
  int step = job.first_step;
  pin(sums);
#pragma unroll 1
  for (; OVERLAPS && step + 1 < job.end_step; step += 2) {
    Pass first(sums, operands, stages);
    stages.advance();
    Pass second(sums, operands, stages);
    stages.advance();
    first.finish<1>(sums);
    second.finish<0>(sums);
  }
#pragma unroll 1
  for (; step < job.end_step; ++step, stages.advance()) {
#pragma unroll
    for (int row = 0; row < TILE_ROWS; row += PASS_ROWS) Pass(sums, operands, stages, row).finish<0>(sums);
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
