// Every thread copies the same chunk of a few rows into each stage.
#pragma once
#include "gemm/cutlass/block.cuh"

struct WeightLoader {
  static constexpr int CHUNKS = STEP_BYTES / 16, ROWS_A_PASS = THREADS / CHUNKS;
  static_assert(TILE_ROWS % ROWS_A_PASS == 0);

  const Gemm& product;
  const Job& job;

  INLINE void load(Stage& stage, int step) const {
    const int chunk = threadIdx.x % CHUNKS, row_bytes = product.steps * STEP_BYTES;
    const u8* from = product.weight + i64(job.tokens.group * product.n) * row_bytes + step * STEP_BYTES + 16 * chunk;
#pragma unroll
    for (int pass = 0; pass < TILE_ROWS / ROWS_A_PASS; ++pass) {
      const int row = pass * ROWS_A_PASS + threadIdx.x / CHUNKS, source = product.weight_row(job.column_tile, row);
      if (source < product.n)
        copy_async(shared_address(&stage.weight_chunk(row, chunk)), from + i64(source) * row_bytes);
    }
    if (FORMAT == FP8_BLOCK && threadIdx.x < 2) {
      const int row = product.weight_row(job.column_tile, threadIdx.x * HALF_ROWS);
      copy_scale(shared_address(&stage.weight_scales[threadIdx.x]), product.block_scales(job.tokens.group, row) + step);
    }
  }
};

// Rows of padding keep whatever the stage held, since no other row's result depends on them.
struct InputLoader {
  static constexpr int CHUNKS = INPUT_STEP_BYTES / 16, ROWS_A_PASS = THREADS / CHUNKS;
  static constexpr int PASSES = ceil_div(TILE_TOKENS, ROWS_A_PASS);
  static_assert(TILE_TOKENS <= THREADS);

  const Gemm& product;
  int value_rows[PASSES], scale_row;

  INLINE InputLoader(const Gemm& product, const Tokens& tokens, TokenTile tile) : product(product) {
    const auto source = [&](int row) { return row < tile.count ? tokens.input_row(tile.first + row) : -1; };
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) value_rows[pass] = source(pass * ROWS_A_PASS + threadIdx.x / CHUNKS);
    scale_row = FP8_INPUT ? source(threadIdx.x) : -1;
  }

  INLINE void load(Stage& stage, int step) const {
    const int chunk = threadIdx.x % CHUNKS;
    const u8* from = product.input + step * INPUT_STEP_BYTES + 16 * chunk;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (value_rows[pass] < 0) continue;
      const u32 to = shared_address(&stage.input_chunk(pass * ROWS_A_PASS + threadIdx.x / CHUNKS, chunk));
      copy_async(to, from + i64(value_rows[pass]) * product.input_stride);
    }
    const float* scales = product.input_scales + step * product.input_scale_stride;
    if (scale_row >= 0) copy_scale(shared_address(&stage.input_scales[threadIdx.x]), scales + scale_row);
  }
};
