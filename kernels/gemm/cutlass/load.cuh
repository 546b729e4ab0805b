// The mainloop's `cp.async` loads. Every thread copies the same chunk of a few rows into each stage.
#pragma once
#include "gemm/cutlass/block.cuh"

struct WeightLoader {
  static constexpr int CHUNKS = BLOCK_K_BYTES / 16;
  static constexpr int ROWS_A_PASS = THREADS / CHUNKS;
  static_assert(TILE_ROWS % ROWS_A_PASS == 0);

  const GemmParams& gemm;
  const WorkTile& work;

  INLINE void load(Stage& stage, int k_block) const {
    if constexpr (FOUR_BIT) return load_four_bit(stage, k_block);
    const int chunk = threadIdx.x % CHUNKS;
    const int row_bytes = gemm.k_blocks * BLOCK_K_BYTES;
    const u8* from = gemm.weight + i64(work.tokens.expert * gemm.n) * row_bytes + k_block * BLOCK_K_BYTES + 16 * chunk;
#pragma unroll
    for (int pass = 0; pass < TILE_ROWS / ROWS_A_PASS; ++pass) {
      const int row = pass * ROWS_A_PASS + threadIdx.x / CHUNKS;
      const int source = gemm.weight_row(work.column_tile, row);
      if (source < gemm.n) cp_async(shared_address(&stage.weight_chunk(row, chunk)), from + i64(source) * row_bytes);
    }
    if (FORMAT == FP8_BLOCK && threadIdx.x < 2) {
      const int row = gemm.weight_row(work.column_tile, threadIdx.x * HALF_ROWS);
      copy_scale(shared_address(&stage.weight_scales[threadIdx.x]),
                 gemm.block_scales(work.tokens.expert, row) + k_block);
    }
  }

  INLINE void load_four_bit(Stage& stage, int k_block) const {
    const int columns = gemm.k_blocks * FOUR_BIT_BLOCK_K;
    const int scale_word = columns / 2 + group_scale_bytes(k_block * FOUR_BIT_BLOCK_K) / 4 * 4;
#pragma unroll
    for (int first = 0; first < CODE_CHUNKS * TILE_ROWS; first += THREADS) {
      const int row = (first + threadIdx.x) / CODE_CHUNKS;
      const int chunk = threadIdx.x % CODE_CHUNKS;
      const int source = gemm.weight_row(work.column_tile, row);
      if (row >= TILE_ROWS || source >= gemm.n) continue;
      const u8* from = gemm.weight + i64(work.tokens.expert * gemm.n + source) * four_bit_row_bytes(columns);
      cp_async(shared_address(&stage.weight_chunk(row, chunk)), from + 16 * (CODE_CHUNKS * k_block + chunk));
      if (chunk == 0) copy_scale(shared_address(&stage.weight_chunk(row, CODE_CHUNKS)), from + scale_word);
    }
  }
};

// Rows of padding keep whatever the stage held, since no other row's result depends on them.
struct InputLoader {
  static constexpr int CHUNKS = INPUT_BLOCK_K_BYTES / 16;
  static constexpr int ROWS_A_PASS = THREADS / CHUNKS;
  static constexpr int PASSES = ceil_div(TILE_TOKENS, ROWS_A_PASS);
  static_assert(TILE_TOKENS <= THREADS);

  const GemmParams& gemm;
  int value_rows[PASSES], scale_row;

  INLINE InputLoader(const GemmParams& gemm, const TokenParams& tokens, TokenTile tile) : gemm(gemm) {
    const auto source = [&](int row) { return row < tile.count ? tokens.input_row(tile.first + row) : -1; };
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) value_rows[pass] = source(pass * ROWS_A_PASS + threadIdx.x / CHUNKS);
    scale_row = FP8_INPUT ? source(threadIdx.x) : -1;
  }

  INLINE void load(Stage& stage, int k_block) const {
    const int chunk = threadIdx.x % CHUNKS;
    const u8* from = gemm.input + k_block * INPUT_BLOCK_K_BYTES + 16 * chunk;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (value_rows[pass] < 0) continue;
      const u32 to = shared_address(&stage.input_chunk(pass * ROWS_A_PASS + threadIdx.x / CHUNKS, chunk));
      cp_async(to, from + i64(value_rows[pass]) * gemm.input_stride);
    }
    const float* scales = gemm.input_scales + k_block * gemm.input_scale_stride;
    if (scale_row >= 0) copy_scale(shared_address(&stage.input_scales[threadIdx.x]), scales + scale_row);
  }
};
