// Finds a cache's part of a page, where a page may hold several caches; see `PackedPages` in Rust.
#pragma once
#include "attention/plane.cuh"

constexpr int KIB = 1024;

struct PagedPlane {
  const int* tables;
  int table_stride;
  int parts;             // a table's entries for each PAGE_TOKENS tokens
  int page_size, first;  // in KiB, which is one row of DeepSeek-V4's KV; or else in rows of a KV cache

  // Where the plane that holds this token starts.
  INLINE int start(int slot, int token) const {
    return tables[i64(slot) * table_stride + token / PAGE_TOKENS * parts] * page_size + first;
  }

  // The row of the `index`th entry, if each stands for RATIO tokens. It is in the page of the last of them.
  template <int RATIO>
  INLINE int row(int slot, int index) const {
    const int token = (index + 1) * RATIO - 1;
    return start(slot, token) + token % PAGE_TOKENS / RATIO;
  }
};
