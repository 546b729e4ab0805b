// The mainloop on tcgen05's block-scaled MMAs. The tensor cores apply every scale, so a tile's whole sum stays in
// tensor memory, and the math warps read it once. The issuing warp turns each stage's scales into factor tiles while
// the MMAs of the stage before still run.
#pragma once
#include "gemm/deepgemm/partials_sm100.cuh"
#include "gemm/ue8m0.cuh"

static_assert(!BLOCK_SCALED || TILE_ROWS % 128 == 0, "a factor tile has 128 rows");
static_assert(!BLOCK_SCALED || STAGE_BYTES >= 128 * BLOCK_K_BYTES, "an MMA reads 128 tokens, all within its stage");

constexpr BlockScaled MMA_TYPES = FP4_INPUT     ? BlockScaled::E2M1_E2M1_UE4M3
                                  : FP4_WEIGHTS ? BlockScaled::E4M3_E2M1_UE8M0
                                                : BlockScaled::E4M3_E4M3_UE8M0;

// The weights' factor tiles follow the input's: for each word of a row's scales, those of all rows.
constexpr int weight_factor_tile(int word, int row) { return INPUT_FACTOR_TILES + (word * TILE_ROWS + row) / 128; }

// A padding token's factor is whatever the stage held, and reaches only its own sums.
INLINE void write_factor_tiles(const Stages& stages) {
#pragma unroll
  for (int word = 0; word < INPUT_FACTOR_TILES; ++word) {
    write_factor_tile(&shared_at<uint4>(stages.factor_tile(word)), [&](int token) {
      const int at = stages.input_scales() + token * TOKEN_SCALE_BYTES + 4 * word;
      return FP4_INPUT ? shared_at<u32>(at) : to_ue8m0(shared_at<float>(at));
    });
  }
#pragma unroll
  for (int i = 0; i < 128 * WEIGHT_FACTOR_TILES; i += 128) {
    const int word = i / TILE_ROWS, first = i % TILE_ROWS;
    write_factor_tile(&shared_at<uint4>(stages.factor_tile(weight_factor_tile(word, first))), [&](int row) {
      return FP4_WEIGHTS ? shared_at<u32>(stages.weight_scales() + (first + row) * ROW_SCALE_BYTES + 4 * word)
                         : to_ue8m0(shared_at<float>(stages.weight_scales() + first / SCALE_BLOCK * sizeof(float)));
    });
  }
}

// One thread starts a k-block's four MMAs. An FP4 input's second term goes over the same weights as its first.
INLINE void multiply_stage(const Stages& stages, const Partials& partials, bool is_first) {
  const auto factors = [&](int tile) {
    return partials.start + SUM_COLUMNS + (stages.stage * FACTOR_TILES + tile) * FACTOR_TILE_COLUMNS;
  };
#pragma unroll
  for (int tile = 0; tile < FACTOR_TILES; ++tile) {
    tcgen05_copy_factor_tile(factors(tile), shared_address(stages.factor_tile(tile)));
  }
  const u64 input = smem_descriptor(shared_address(stages.input()));
  const u32 weights_at = shared_address(stages.weights());
  const u64 weights = FP4_INPUT ? narrow_smem_descriptor(weights_at) : smem_descriptor(weights_at);
#pragma unroll
  for (int step = 0; step < BLOCK_K_BYTES / 32; ++step) {
    const int weight_step = step % (WEIGHT_ROW_BYTES / 32);
    tcgen05_mma_block_scaled<MMA_TYPES, TILE_ROWS>(
        partials.at(0, 0), advance_descriptor(input, 32 * step), advance_descriptor(weights, 32 * weight_step),
        factors(FP4_INPUT ? step : 0), factors(weight_factor_tile(FP4_INPUT ? weight_step : 0, 0)),
        FORMAT == MXFP4 ? step : 0, !is_first || step > 0);
  }
}

INLINE void issue_block_scaled_mmas(const GemmParams& gemm, const TokenParams& tokens, Stages stages,
                                    Partials partials) {
  pdl_wait();
  for_each_work_tile(gemm, tokens, [&](const WorkTile& work) {
    partials.wait_until_empty();
#pragma unroll 1
    for (int k_block = work.first_k_block; k_block < work.end_k_block; ++k_block, stages.advance()) {
      stages.wait_until_full();
      write_factor_tiles(stages);
      // For the factor tiles, and for any rows that `cp.async` gathered.
      fence_proxy_async();
      __syncwarp();
      tcgen05_fence_after_sync();
      if (elect_one()) {
        multiply_stage(stages, partials, k_block == work.first_k_block);
        if (k_block + 1 == work.end_k_block) tcgen05_commit(partials.full());
        CLUSTER > 1 ? tcgen05_commit_multicast<CLUSTER>(stages.empty()) : tcgen05_commit(stages.empty());
      }
      __syncwarp();
    }
    partials.advance();
  });
  partials.free();
}

struct BlockScaledMainloop {
  Partials partials;

  static INLINE int token_warp() { return Partials::token_warp(); }

  // Once the sums are in registers, the next tile's MMAs run beside this one's epilogue.
  INLINE void accumulate(Accumulators& sums, const WorkTile& work, Stages&, int warp) {
    partials.wait_until_full();
    __syncwarp();
    tcgen05_fence_after_sync();
    if (16 * warp < work.tokens.count) partials.read([&](int i, float sum) { sums[i] = sum; });
    partials.release();
    partials.advance();
  }
};
