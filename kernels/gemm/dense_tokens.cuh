// The rows of a dense GEMM: every token, in order. `gemm/grouped_tokens.cuh` is its twin for experts.
#pragma once
#include "gemm/operands.cuh"

constexpr bool GROUPED = false;

struct TokenParams {
  int count;

  INLINE int tile_count() const { return ceil_div(count, TILE_TOKENS); }
  INLINE TokenTile tile(int i) const { return {i * TILE_TOKENS, min(count - i * TILE_TOKENS, TILE_TOKENS), 0}; }
  INLINE int input_row(int row) const { return row; }
  INLINE float routing_weight(int) const { return 1.0f; }
};
