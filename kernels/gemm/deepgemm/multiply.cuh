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

INLINE void add_bf16_stage(Sums& sums, const Stages& stages, u64 input, u64 weights) {
  pin(sums);
  begin_products();
#pragma unroll
  for (int k = 0; k < STEP_BYTES; k += 32) wgmma_bf16(sums, advanced(input, k), advanced(weights, k), true);
  commit_products();
  wait_for_products<0>();
  pin(sums);
  release(stages);
}

// FP8 WGMMA adds with fewer bits than f32 has, and each step has scales of its own. So a step gets fresh partial sums,
// which are scaled into the real ones while the other warpgroup has the tensor cores.
INLINE void add_fp8_stage(Sums& sums, const Stages& stages, u64 input, u64 weights) {
  constexpr int PASS_ROWS = TILE_ROWS == 256 ? 128 : TILE_ROWS;  // both kinds of sum must fit the registers
  const float* input_scales = &shared_at<float>(stages.input_scales()) + threadIdx.x / 32 * 16 + lane_id() / 4;
  float token_scales[2];
#pragma unroll
  for (int first_row = 0; first_row < TILE_ROWS; first_row += PASS_ROWS) {
    float partial[PASS_ROWS / 2];
    begin_products();
#pragma unroll
    for (int k = 0; k < STEP_BYTES; k += 32) {
      wgmma_e4m3(partial, advanced(input, k), advanced(weights, first_row * STEP_BYTES + k), k > 0);
    }
    commit_products();

    if (first_row == 0) token_scales[0] = input_scales[0], token_scales[1] = input_scales[8];
    float scales[PASS_ROWS / SCALE_RUN][2];
#pragma unroll
    for (int run = 0; run < PASS_ROWS / SCALE_RUN; ++run) {
      const float* weight_scales = &shared_at<float>(stages.weight_scales()) + first_row / SCALE_RUN;
      const float weight_scale = FORMAT == FP8_BLOCK ? weight_scales[run] : 1.0f;
      scales[run][0] = token_scales[0] * weight_scale, scales[run][1] = token_scales[1] * weight_scale;
      pin(scales[run]);
    }

    wait_for_products<0>();
    pin(partial);
    if (first_row + PASS_ROWS == TILE_ROWS) release(stages);
#pragma unroll
    for (int i = 0; i < PASS_ROWS / 2; ++i)
      sums[first_row / 2 + i] += partial[i] * scales[2 * i / SCALE_RUN][i / 2 % 2];
  }
}

INLINE void multiply(Sums& sums, const Job& job, Stages& stages, int warpgroup) {
  const auto operand_at = [](int offset) { return k_major(0) | settled(k_major(shared_address(offset))); };
  const u64 first_input = operand_at(warpgroup * 64 * STEP_BYTES), first_weights = operand_at(INPUT_BYTES);
#pragma unroll 1
  for (int step = job.first_step; step < job.end_step; ++step, stages.advance()) {
    const u64 input = advanced(first_input, stages.input()), weights = advanced(first_weights, stages.input());
    stages.wait_until_full();
    if constexpr (FP8_INPUT) {
      add_fp8_stage(sums, stages, input, weights);
    } else {
      add_bf16_stage(sums, stages, input, weights);
    }
  }
}

// For a warpgroup that has only padding.
INLINE void pass_over(const Job& job, Stages& stages) {
#pragma unroll 1
  for (int step = job.first_step; step < job.end_step; ++step, stages.advance()) {
    stages.wait_until_full();
    release(stages);
  }
}

INLINE float4 load_from_block(int offset, int rank) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address_in_block(shared_address(offset), rank))
               : "memory");
  return v;
}

// Each block of the cluster leaves its part where its ring was, and adds up, in order, all the parts of some of the
// warps. Returns whether this warp now has whole sums.
INLINE bool add_parts(Sums& sums, bool has_tokens) {
  constexpr int WARP_BYTES = 16 * TILE_ROWS * sizeof(float), QUADS = TILE_ROWS / 8;
  static_assert(SPLIT == 1 || TILE_TOKENS / 16 * WARP_BYTES <= STAGES * STAGE_BYTES);
  const int warp = threadIdx.x / 32, own = warp * WARP_BYTES + lane_id() * sizeof(float4);
  sync_threads<MATH_THREADS>(1);
  if (has_tokens) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      shared_at<float4>(own + 512 * i) = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    }
  }
  sync_cluster_shared();
  if (!has_tokens || warp % SPLIT != blockIdx.x % SPLIT) return false;
#pragma unroll
  for (float& sum : sums) sum = 0.0f;
#pragma unroll(TILE_ROWS == 64 ? 2 : 1)
  for (int part = 0; part < SPLIT; ++part) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      const float4 v = load_from_block(own + 512 * i, part);
      sums[4 * i] += v.x, sums[4 * i + 1] += v.y, sums[4 * i + 2] += v.z, sums[4 * i + 3] += v.w;
    }
  }
  return true;
}
