// The arguments that attention's kernels share. `arguments.rs` declares them too.
#pragma once
#include "attention/plane.cuh"

// See `Batch` in Rust. No kernel of the step writes these arrays.
struct Step {
  const int* positions;
  const int* slots;
  const int* cache_rows;
  const float2* rotations;
  const int* page_tables;
  int table_stride, decodes;
  u32* stamps;
};

extern "C" int printf(const char*, ...);
struct Stamps {
  u32 times[10] = {};
  INLINE Stamps() { at(0); }
  INLINE void at(int i, u32 after = 0) {
    if constexpr (STAMPS > 0) {
      if (after == 0x12345678) asm volatile("nanosleep.u32 1;" ::: "memory");
      asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(times[i])::"memory");
    }
  }
  INLINE void save(const Step& step, int kernel, int block = 1) {
    if constexpr (STAMPS > 0) {
      if (threadIdx.x || blockIdx.x != block || blockIdx.y || blockIdx.z) return;
      const u32 n = *(volatile u32*)step.stamps + (kernel == 0);
      if (kernel == 0) *step.stamps = n;
      for (int i = 0; i < 10; ++i) step.stamps[64 + n % 8 * 64 + kernel * 16 + i] = times[i];
      if (kernel == 0 && n == STAMPS) {
        for (int m = n - 2; m < n; ++m)
          for (int k = 0; k < 3; ++k) {
            const u32* t = step.stamps + 64 + m % 8 * 64;
            const auto d = [&](int i) { return t[16 * k + i] ? int(t[16 * k + i] - t[2]) : 0; };
            printf("stamp k%d %d %d %d %d %d %d %d %d %d %d\n", k, d(0), d(1), d(2), d(3), d(4), d(5), d(6), d(7), d(8),
                   d(9));
          }
      }
    }
  }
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
