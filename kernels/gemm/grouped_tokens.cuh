// The rows of a grouped GEMM: (token, expert) pairs, as `moe/sort.cuh` sorted them. All of it is an earlier kernel's
// output.
// Constant: EXPERTS_PER_TOKEN.
//
// The gate-up GEMM gathers each row's token, and applies its routing weight. The down GEMM is linear, so it needs to
// know only each tile's expert, unless it has a bias to weigh.
#pragma once
#include "gemm/operands.cuh"

constexpr bool GROUPED = true;

struct TokenParams {
  const int* tiles_in_use;
  const int2* tiles;
  const int* pairs;
  const float* weights;
  i64 max_tiles;

  INLINE int tile_count() const { return *tiles_in_use; }

  // Tiles past the last have no rows.
  INLINE TokenTile tile(int i) const {
    const int2 tile = i < max_tiles ? tiles[i] : int2{0, 0};
    return {i * TILE_TOKENS, tile.y, tile.x};
  }

  INLINE int input_row(int row) const { return RESULT == SWIGLU ? u32(pairs[row]) / EXPERTS_PER_TOKEN : row; }
  INLINE float routing_weight(int row) const { return weights[pairs[row]]; }
};
