// The arguments that attention's kernels share. `arguments.rs` declares them too.
#pragma once
#include "attention/plane.cuh"

// See `Batch` in Rust. No kernel of the step writes these arrays.
struct Step {
  const int* positions;
  const int* slots;
  const int* cache_rows;
  const float2* rotations;
  const int* block_tables;
  int table_stride, decodes;
};

struct Rows {
  bf16* start;
  i64 stride;

  INLINE bf16* operator[](int row) const { return start + row * stride; }
};

// Prefill reads whole pages, and 0 * NaN is NaN. So a chunk's last token clears the rest of its page: up to here.
INLINE int end_of_clearing(const Step& step, int row, int rows) {
  const int cache_row = step.cache_rows[row];
  return row + 1 < rows && step.cache_rows[row + 1] == cache_row + 1 ? 0 : PAGE_TOKENS;
}
