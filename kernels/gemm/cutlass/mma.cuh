// One stage's MMAs. A thread's accumulators are laid out as `common/mma.cuh` says.
#pragma once
#include "common/mma.cuh"
#include "gemm/cutlass/block.cuh"

// As `mma_bf16`, but with 32 of k: each register is four consecutive values.
INLINE void mma_e4m3(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Two chunks of each of the warp's weight rows: [group][2 * half + chunk].
using WeightFragments = u32[ROW_GROUPS][4];

INLINE void multiply_alike(Accumulators& sums, Stage& stage, const WeightFragments& weights, int chunk) {
#pragma unroll
  for (int t = 0; t < TOKEN_GROUPS; ++t) {
    u32 input[4];
    ldmatrix(input, shared_address(&stage.input_chunk(first_token(t) + lane_id() % 16, chunk + lane_id() / 16)));
#pragma unroll
    for (int i = 0; i < 2 * ROW_GROUPS; ++i) {
      const u32* b = &weights[i / 2][2 * (i % 2)];
      if constexpr (FP8_INPUT) {
        mma_e4m3(sums[t][i % 2][i / 2], input, b[0], b[1]);
      } else {
        mma_bf16(sums[t][i % 2][i / 2], input, b[0], b[1]);
      }
    }
  }
}

// A thread has four consecutive weights where `mma_bf16` expects two and two. Any order of k gives the same sum, so it
// reads the same four activations.
INLINE void multiply_widened(Accumulators& sums, Stage& stage, const WeightFragments& weights, int chunk, int which) {
  const auto four_values = [&](int row) {
    const uint4& both = stage.input_chunk(row + lane_id() / 4, 2 * (chunk + which) + lane_id() % 4 / 2);
    return reinterpret_cast<const uint2*>(&both)[lane_id() % 2];
  };
#pragma unroll
  for (int t = 0; t < TOKEN_GROUPS; ++t) {
    const uint2 upper = four_values(first_token(t)), lower = four_values(first_token(t) + 8);
#pragma unroll
    for (int i = 0; i < 2 * ROW_GROUPS; ++i) {
      const u32 bytes = weights[i / 2][2 * (i % 2) + which];
      mma_bf16(sums[t][i % 2][i / 2], {upper.x, lower.x, upper.y, lower.y}, widen_e4m3<0>(bytes), widen_e4m3<1>(bytes));
    }
  }
}

// Hopper runs `mma_e4m3` as conversions and 16-bit MMAs, and a whole stage of those would not fit its registers.
constexpr int CHUNKS_UNROLLED = __CUDA_ARCH__ == 900 && FP8_INPUT ? 1 : 4;

INLINE void add_unscaled(Accumulators& sums, Stage& stage) {
#pragma unroll CHUNKS_UNROLLED
  for (int chunk = 0; chunk < BLOCK_K_BYTES / 16; chunk += 2) {
    WeightFragments weights;
#pragma unroll
    for (int g = 0; g < ROW_GROUPS; ++g) {
      const int row = first_row(lane_id() / 16, g) + lane_id() % 8;
      ldmatrix(weights[g], shared_address(&stage.weight_chunk(row, chunk + lane_id() / 8 % 2)));
    }
    if constexpr (WIDENS) {
      multiply_widened(sums, stage, weights, chunk, 0);
      multiply_widened(sums, stage, weights, chunk, 1);
    } else {
      multiply_alike(sums, stage, weights, chunk);
    }
  }
}

// A thread has a word of each chunk of a weight row: eight consecutive codes, which serve two MMAs.
INLINE void add_four_bit(Accumulators& sums, Stage& stage, int k_block) {
  const int place_in_word = 8 * (group_scale_bytes(k_block * FOUR_BIT_BLOCK_K) % 4);
#pragma unroll 1
  for (int chunk = 0; chunk < CODE_CHUNKS; ++chunk) {
    const int own_group = 8 * group_scale_bytes(32 * chunk + 8 * (lane_id() % 4));
    u32 weights[2 * ROW_GROUPS][4];
#pragma unroll
    for (int i = 0; i < 2 * ROW_GROUPS; ++i) {
      const int row = first_row(i % 2, i / 2) + lane_id() / 4;
      const u32 codes = reinterpret_cast<const u32*>(&stage.weight_chunk(row, chunk))[lane_id() % 4];
      const bf16x2 scale = group_scale(stage.weight_chunk(row, CODE_CHUNKS).x >> place_in_word + own_group, 0);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) weights[i][pair] = widen_codes(codes, pair, scale);
    }
    const auto eight_values = [&](int row) {
      return in_code_order(stage.input_chunk(row + lane_id() / 4, 4 * chunk + lane_id() % 4));
    };
#pragma unroll
    for (int t = 0; t < TOKEN_GROUPS; ++t) {
      const uint4 upper = eight_values(first_token(t)), lower = eight_values(first_token(t) + 8);
#pragma unroll
      for (int i = 0; i < 2 * ROW_GROUPS; ++i) {
        mma_bf16(sums[t][i % 2][i / 2], {upper.x, lower.x, upper.y, lower.y}, weights[i][0], weights[i][1]);
        mma_bf16(sums[t][i % 2][i / 2], {upper.z, lower.z, upper.w, lower.w}, weights[i][2], weights[i][3]);
      }
    }
  }
}

// A k-block that has scales of its own gets fresh partial sums, which are scaled into the accumulators.
INLINE void add_stage(Accumulators& sums, Stage& stage, int k_block) {
  if constexpr (FOUR_BIT) return add_four_bit(sums, stage, k_block);
  if (!FP8_INPUT && FORMAT != FP8_BLOCK) return add_unscaled(sums, stage);
  Accumulators partial = {};
  add_unscaled(partial, stage);
#pragma unroll
  for (int t = 0; t < TOKEN_GROUPS; ++t) {
#pragma unroll
    for (int i = 0; i < 8 * ROW_GROUPS; ++i) {
      const int c = i % 4;
      const int half = i / 4 % 2;
      const int g = i / 8;
      const float input_scale = FP8_INPUT ? stage.input_scales[first_token(t) + lane_id() / 4 + c / 2 * 8] : 1.0f;
      const float weight_scale = FORMAT == FP8_BLOCK ? stage.weight_scales[half] : 1.0f;
      sums[t][half][g][c] += partial[t][half][g][c] * (input_scale * weight_scale);
    }
  }
}
