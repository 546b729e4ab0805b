// The loader (producer) warps, which keep the ring of stages full.
#pragma once
#include "gemm/deepgemm/block.cuh"

// The arrivals on a stage's `full` barrier: the weights, each lane that copies their scales, and the input.
constexpr int LOADER_ARRIVALS = 1 + (FP4_WEIGHTS ? 32 : SCALE_RUNS) + (GATHERS ? WARPGROUP : 1);
constexpr bool HAS_INPUT_SCALES = FP8_INPUT || FP4_INPUT;

// TMA spreads MXFP4's codes out to a byte's room each. Its map then counts in codes, and its barrier the packed bytes.
constexpr int SENT_ROW_BYTES = FP4_WEIGHTS ? SCALE_BLOCK / 2 : WEIGHT_ROW_BYTES;

// One warp loads a tile's weights with TMA. Blocks that share them each multicast one half to both.
struct WeightLoader {
  const TensorMap& map;
  const WorkTile& work;
  int rows[2];
  const float* scales;
  CacheHint hint;

  INLINE WeightLoader(const TensorMap& map, const GemmParams& gemm, const TokenParams& tokens, const WorkTile& work)
      : map(map), work(work) {
    // Few tokens read a weight once, so it need not push anything else out of L2.
    hint = !GROUPED && tokens.tile_count() * TILE_TOKENS <= 128 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    const int expert = work.tokens.expert;
    for (int half = 0; half < 2; ++half) {
      rows[half] = expert * gemm.n + gemm.weight_row(work.column_tile, half * HALF_ROWS);
    }
    scales = gemm.block_scales(expert, gemm.weight_row(work.column_tile, lane_id() * SCALE_RUN));
  }

  INLINE void load(const Stages& stages, int k_block) const {
    constexpr int HALF_BYTES = HALF_ROWS * WEIGHT_ROW_BYTES;
    const u32 to = shared_address(stages.weights());
    if (elect_one()) {
      stages.full().arrive_expect_tx(TILE_ROWS * SENT_ROW_BYTES);
      if (work.multicasts) {
        const int half = blockIdx.x % 2;
        tma_load_multicast<2>(to + half * HALF_BYTES, map, stages.full(), k_block * WEIGHT_ROW_BYTES,
                              half ? rows[1] : rows[0]);
      } else {
        tma_load(to, map, stages.full(), k_block * WEIGHT_ROW_BYTES, rows[0], hint);
        tma_load(to + HALF_BYTES, map, stages.full(), k_block * WEIGHT_ROW_BYTES, rows[1], hint);
      }
    }
    if (lane_id() < SCALE_RUNS) {
      copy_scale(shared_address(stages.weight_scales()) + 4 * lane_id(), scales + k_block);
      stages.full().cp_async_arrive();
    }
  }
};

// Loads the codes of SLOT_K_BLOCKS k-blocks at once, with the first of them.
struct CodeLoader : WeightLoader {
  using WeightLoader::WeightLoader;

  INLINE void load(Stages& stages, int k_block) const {
    if (k_block % SLOT_K_BLOCKS != 0) {
      if (elect_one()) stages.full().arrive();
      return;
    }
    stages.code_slots.wait_until_empty();
    if (elect_one()) {
      stages.full().arrive_expect_tx(SLOT_BYTES);
      for (int half = 0; half < 2; ++half) {
        const u32 to = shared_address(stages.codes()) + half * (SLOT_BYTES / 2);
        tma_load(to, map, stages.full(), k_block * WEIGHT_ROW_BYTES, rows[half], hint);
      }
    }
    stages.code_slots.advance();
  }
};

// The same warp also copies the group scales that follow each four-bit row's codes.
struct Fp4WeightLoader : WeightLoader {
  const u8* weight;
  int columns, last_row;

  INLINE Fp4WeightLoader(const TensorMap& map, const GemmParams& gemm, const TokenParams& tokens, const WorkTile& work)
      : WeightLoader(map, gemm, tokens, work),
        weight(gemm.weight),
        columns(gemm.k_blocks * SCALE_BLOCK),
        last_row((work.tokens.expert + 1) * gemm.n - 1) {}

  INLINE void load(const Stages& stages, int k_block) const {
    const bool suits_tma = FORMAT == NVFP4 || four_bit_row_bytes(columns) % 32 == 0;
    suits_tma ? WeightLoader::load(stages, k_block) : unpack_codes(stages, k_block);
#pragma unroll
    for (int i = 0; i < TILE_ROWS; i += 32) {
      const u8* scales = row_start(i / HALF_ROWS, i % HALF_ROWS + lane_id()) + columns / 2;
      copy_bytes<ROW_SCALE_BYTES>(shared_address(stages.weight_scales()) + (i + lane_id()) * ROW_SCALE_BYTES,
                                  scales + k_block * ROW_SCALE_BYTES);
    }
    stages.full().cp_async_arrive();
  }

 private:
  // Rows past the last are never stored, so any will do.
  INLINE const u8* row_start(int half, int row) const {
    return weight + i64(min(rows[half] + row, last_row)) * four_bit_row_bytes(columns);
  }

  // TMA spreads out only rows that lie a multiple of 32 bytes apart, which a narrow shard's may not.
  INLINE void unpack_codes(const Stages& stages, int k_block) const {
    const int chunk = lane_id() % 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll 4
      for (int row = lane_id() / 8; row < HALF_ROWS; row += 4) {
        copy_bytes<8>(shared_address(stages.weights()) + swizzled(half * HALF_ROWS + row, chunk),
                      row_start(half, row) + k_block * SENT_ROW_BYTES + 8 * chunk);
      }
    }
    if (lane_id() == 0) stages.full().arrive();
  }
};

INLINE void load_input(const TensorMap& map, const GemmParams& gemm, const WorkTile& work, const Stages& stages,
                       int k_block) {
  const u32 scale_bytes =
      HAS_INPUT_SCALES && work.tokens.count > 0 ? ceil_div(work.tokens.count, 4) * (4 * TOKEN_SCALE_BYTES) : 0;
  const float* scales =
      gemm.input_scales + k_block * gemm.input_scale_stride * TOKEN_SCALE_WORDS + work.tokens.first * TOKEN_SCALE_WORDS;
  if (!elect_one()) return;
  stages.full().arrive_expect_tx(INPUT_BYTES + scale_bytes);
  tma_load(shared_address(stages.input()), map, stages.full(), k_block * BLOCK_K_BYTES, work.tokens.first);
  if (scale_bytes > 0) tma_load_1d(shared_address(stages.input_scales()), scales, scale_bytes, stages.full());
}

// TMA cannot gather rows, so a warpgroup gathers each row's token with `cp.async`, eight threads to a row. Rows of
// padding keep whatever the stage held, since no other row's result depends on them.
struct Gatherer {
  static constexpr int PASSES = TILE_TOKENS / 16;

  const GemmParams& gemm;
  const int thread = threadIdx.x % WARPGROUP;
  int first_chunks[PASSES];  // each row's start, in 16-byte chunks; negative for padding
  int scale_token;

  INLINE Gatherer(const GemmParams& gemm, const TokenParams& tokens, TokenTile tile) : gemm(gemm) {
    const auto token_of = [&](int row) { return row < tile.count ? tokens.input_row(tile.first + row) : -1; };
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      first_chunks[pass] = token_of(16 * pass + thread / 8) * (gemm.input_stride / 16);
    }
    scale_token = HAS_INPUT_SCALES ? token_of(thread) : -1;
  }

  INLINE void load(const Stages& stages, int k_block) const {
    const u32 to = shared_address(stages.input()) + swizzled(thread / 8, thread % 8);
    const uint4* input = reinterpret_cast<const uint4*>(gemm.input);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const u32 chunk = u32(first_chunks[pass]) + 8 * k_block + thread % 8;
      if (first_chunks[pass] >= 0) cp_async(to + pass * 16 * BLOCK_K_BYTES, input + chunk);
    }
    const float* scales = gemm.input_scales + k_block * gemm.input_scale_stride * TOKEN_SCALE_WORDS;
    if (scale_token >= 0) {
      copy_bytes<TOKEN_SCALE_BYTES>(shared_address(stages.input_scales()) + TOKEN_SCALE_BYTES * thread,
                                    scales + scale_token * TOKEN_SCALE_WORDS);
    }
    stages.full().cp_async_arrive();
  }
};

template <typename Fill>
INLINE void fill_stages(const WorkTile& work, Stages& stages, Fill fill) {
#pragma unroll 1
  for (int k_block = work.first_k_block; k_block < work.end_k_block; ++k_block, stages.advance()) {
    stages.wait_until_empty();
    fill(k_block);
  }
}

template <typename Weights = WeightLoader>
INLINE void load(const TensorMap& input_map, const TensorMap& weight_map, const GemmParams& gemm,
                 const TokenParams& tokens, Stages stages) {
  const int warp = warp_id() - MATH_WARPS;
  // A dense GEMM's weights fill the ring while the kernel before it still runs. That one may be waiting for another
  // rank, for longer than the ring's waits allow, so the loader then waits for it too.
  bool has_waited = GROUPED || warp != 0;
  if (has_waited) pdl_wait();
  if (GATHERS) {
    for_each_work_tile(gemm, tokens, [&](const WorkTile& work) {
      const Weights weights(weight_map, gemm, tokens, work);
      const Gatherer input(gemm, tokens, work.tokens);
      fill_stages(work, stages, [&](int k_block) {
        if (warp == 0) weights.load(stages, k_block);
        input.load(stages, k_block);
      });
    });
  } else if (warp == 0) {
    for_each_work_tile(gemm, tokens, [&](const WorkTile& work) {
      const Weights weights(weight_map, gemm, tokens, work);
      fill_stages(work, stages, [&](int k_block) {
        weights.load(stages, k_block);
        const bool is_full = stages.stage == STAGES - 1 || stages.code_slots.stage == CODE_SLOTS - 1;
        if (!has_waited && is_full) pdl_wait(), has_waited = true;
      });
    });
  } else if (warp == 1) {
    for_each_work_tile(gemm, tokens, [&](const WorkTile& work) {
      fill_stages(work, stages, [&](int k_block) { load_input(input_map, gemm, work, stages, k_block); });
    });
  }
  cp_async_commit();
  cp_async_wait<0>();
  if (CLUSTER > 1 && warp == 0) pdl_wait(), stages.wait_for_last_releases();
}
