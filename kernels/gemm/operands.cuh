// The GEMM that the tiled back ends compute: input [tokens, k] times weight [n, k] transposed, a tile at a time.
// Constants: FORMAT, FP8_INPUT, BIASED, GLU, RESULT, TILE_TOKENS (BLOCK_M), TILE_ROWS (BLOCK_N), SPLIT_K,
// STAGES.
#pragma once
#include "gemm/four_bit.cuh"
#include "gemm/glu.cuh"

// The values of RESULT.
constexpr int ROWS = 0;       // bf16 [tokens, n]
constexpr int LOGITS = 1;     // f32 [tokens, n]
constexpr int SWIGLU = 2;     // [tokens, n / 2] in the input's format, from n / 2 gate rows and then as many up rows
constexpr int INT8_ROWS = 3;  // [tokens, n] as in `common/int8_rows.cuh`; only `deepgemm` writes these

// A stage holds one *k-block*, which is this much of each weight row: one scale's worth in FP8. Four bits that are
// widened have the columns of bf16.
constexpr int BLOCK_K_BYTES = 128;
constexpr int HALF_ROWS = TILE_ROWS / 2;
static_assert(!FP8_INPUT || FORMAT != BF16);
static_assert(!FP8_INPUT || RESULT != SWIGLU || HALF_ROWS == SCALE_BLOCK, "a tile holds what shares a scale");

// Consecutive rows of the output, which all use one expert's weight. A dense GEMM has only expert zero.
struct TokenTile {
  int first;
  int count;
  int expert;
};

struct GemmParams {
  const u8* input;
  const float* input_scales;  // [k / 128, input_scale_stride]
  const u8* weight;
  const float* weight_scales;
  u8* output;
  float* output_scales;
  int input_stride;  // in bytes, as is the output's
  int input_scale_stride;
  int output_stride;
  int output_scale_stride;
  int n;
  int k_blocks;
  const float* bias;  // [expert, n]

  INLINE int column_tiles() const { return ceil_div(n, TILE_ROWS); }

  // The row of the expert's weight that is a tile's `row`. Under SWIGLU a tile's second half is the up rows of its
  // first.
  INLINE int weight_row(int column_tile, int row) const {
    if (RESULT != SWIGLU) return column_tile * TILE_ROWS + row;
    return column_tile * HALF_ROWS + row + (row < HALF_ROWS ? 0 : n / 2 - HALF_ROWS);
  }

  // A weight row's block scales, one for each k-block. Rows past the last are never stored, so any scale will do.
  INLINE const float* block_scales(int expert, int row) const {
    return weight_scales + (expert * ceil_div(n, SCALE_BLOCK) + min(row, n - 1) / SCALE_BLOCK) * k_blocks;
  }

  // The per-channel scales of an even row and the next.
  INLINE const float2* row_scales(int expert, int row) const {
    return reinterpret_cast<const float2*>(weight_scales + expert * n + min(row, n - 2));
  }

  INLINE float bias_of(int expert, int row) const { return bias[expert * n + min(row, n - 1)]; }

  INLINE int first_k_block(int part) const { return k_blocks * part / SPLIT_K; }

  template <typename T>
  INLINE T* output_at(int row, int byte) const {
    return reinterpret_cast<T*>(output + i64(row) * output_stride + byte);
  }
};

// The threadblock swizzle: the tile of tokens and the tile of columns that come `index`th. Tiles go down a band of
// tokens before they go across, so that those in work at one time share most of their operands in L2.
INLINE int2 swizzled_tile_order(int index, u32 band, int token_tiles, int column_tiles) {
  const u32 band_tiles = band * column_tiles;
  const u32 top = index / band_tiles * band;
  const u32 within = index % band_tiles;
  const u32 height = min(band, token_tiles - top);
  return {int(top + within % height), int(within / height)};
}
