// The arguments that the attention kernels share. `ops/attention/params.rs` mirrors them.
#pragma once
#include "attention/plane.cuh"

// Sparse attention over so few rows gathers ahead of its wait, so the kernel after an indexer's holds it back.
constexpr int EARLY_GATHER_ROWS = 8;

// The step's attention metadata; `Batch` in Rust describes each array. No attention kernel writes them.
struct BatchParams {
  const int* positions;
  const int* slots;
  const int* cache_rows;
  const float2* rotations;
  const int* block_tables;
  int table_stride, decodes;
  int fold_rows;  // the most rows in a fold; see `split_kv.cuh`
};

struct StridedRows {
  bf16* start;
  i64 stride;

  INLINE bf16* operator[](int row) const { return start + row * stride; }
};

// Prefill reads whole pages, and 0 * NaN is NaN, so a chunk's last token clears the rest of its page. Gives the token
// of the page at which `row` stops clearing: zero for any other row.
INLINE int end_of_clearing(const BatchParams& batch, int row, int rows) {
  const int cache_row = batch.cache_rows[row];
  return row + 1 < rows && batch.cache_rows[row + 1] == cache_row + 1 ? 0 : PAGE_TOKENS;
}
