// The ring of partial sums in tensor memory (TMEM), which the issuing warp's MMAs fill and the math warps read.
#pragma once
#include "common/tcgen05.cuh"
#include "gemm/deepgemm/block.cuh"

// Blocks of two clusters, each holding the tensor memory that the other's partner waits for, would wait for ever.
static_assert(SHARED_BYTES > 113 * 1024, "two blocks must not fit one SM");

// Each stage's factor tiles have columns of their own, after the sums.
constexpr int SUM_COLUMNS = TMEM_COLUMNS - STAGES * FACTOR_TILES * FACTOR_TILE_COLUMNS;
constexpr int PARTIALS = lesser(SUM_COLUMNS / TILE_ROWS, 4);
static_assert(PARTIALS > 0);
// The reads of tensor memory that share one wait. Each takes 32 rows, and 16 registers.
constexpr int LOADS_IN_FLIGHT = TILE_ROWS % 128 == 0 ? 4 : TILE_ROWS % 96 == 0 ? 3 : TILE_ROWS % 64 == 0 ? 2 : 1;
constexpr int TMEM_START_AT = PARTIALS_AT + Ring<PARTIALS>::BYTES;
static_assert(TMEM_START_AT + sizeof(u32) <= SHARED_BYTES);

struct Partials : Ring<PARTIALS> {
  u32 start;
  int own_lane;  // the first of a math warp's 16

  // Which 16 of a tile's tokens a math warp takes. Of the 32 lanes that it reaches, each warpgroup reads one half.
  static INLINE int token_warp() { return MATH_WARPS == 4 ? warp_id() : warp_id() % 4 * 2 + warp_id() / 4; }

  INLINE u32 at(int lane, int column) const { return start + tmem_address(lane, stage * TILE_ROWS + column); }

  // Calls `take(i, value)` with a math thread's share of the current sum, in the order of its `Accumulators`.
  template <typename Take>
  INLINE void read(Take take) const {
#pragma unroll
    for (int first = 0; first < TILE_ROWS; first += 32 * LOADS_IN_FLIGHT) {
      float partial[LOADS_IN_FLIGHT][16];
#pragma unroll
      for (int load = 0; load < LOADS_IN_FLIGHT; ++load) tmem_load(at(own_lane, first + 32 * load), partial[load]);
      tmem_wait(partial);
#pragma unroll
      for (int i = 0; i < 16 * LOADS_IN_FLIGHT; ++i) take(first / 2 + i, partial[i / 16][i % 16]);
    }
  }

  INLINE void release() const {
    tcgen05_fence_before_sync();
    __syncwarp();
    if (lane_id() == 0) empty().arrive();
  }

  // The issuing warp goes once round the ring, so that every partial sum has been read before its memory is freed.
  INLINE void free() {
    for (int i = 0; i < PARTIALS; ++i, advance()) wait_until_empty();
    __syncwarp();
    tcgen05_fence_after_sync();
    tmem_dealloc(start);
  }
};

// Every thread of the block calls this once.
INLINE Partials make_partials() {
  const Ring<PARTIALS> ring{shared_address(PARTIALS_AT)};
  if (warp_id() == ISSUING_WARP) {
    tmem_alloc(shared_address(TMEM_START_AT));
    if (lane_id() == 0) ring.init(1, MATH_WARPS), fence_mbarrier_init();
  }
  tcgen05_fence_before_sync();
  __syncthreads();
  tcgen05_fence_after_sync();
  return {ring, settled(shared_at<u32>(TMEM_START_AT)), warp_id() % 4 * 32 + warp_id() / 4 * 16};
}
