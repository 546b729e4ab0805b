// One warp's ring of weights in shared memory. A stage is 128 bytes of each of 2 x PAIRS rows, with the 128-byte
// swizzle.
//
// TMA fills it where the card has that, which streams a few percent faster than `cp.async` and leaves L2 to other data.
#pragma once
#include "common/memory.cuh"
#include "common/tma.cuh"
#include "common/warp.cuh"

// The rows are two runs of PAIRS, which start SIDE_ROWS apart, in a matrix of ROW_BYTES.
template <bool TMA, int PAIRS, int SIDE_ROWS, int ROW_BYTES, int STAGES>
struct WeightRing {
  static constexpr int STAGE_BYTES = 2 * PAIRS * 128;
  // Rows that are not whole lines share lines with other copies, which must still find them in L2.
  static constexpr CacheHint HINT = ROW_BYTES % 128 == 0 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;

  u8* const stages;
  const u32 barriers;  // one for each stage
  const TensorMap& map;
  const u8* values;
  int first_row, end_row;

  static INLINE int offset(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

  INLINE void init() const {
    if constexpr (TMA) {
      if (lane_id() < STAGES) barrier(lane_id()).init(1);
      fence_mbarrier_init();
      __syncwarp();
    }
  }

  INLINE void aim(const u8* matrix, int first, int end) { values = matrix, first_row = first, end_row = end; }

  // Called for every k-block, in order, whether or not it is `real`. Rows past the end hold something finite.
  INLINE void fetch(int k_block, int first_byte, bool real) const {
    const u32 to = shared_address(stages) + k_block % STAGES * STAGE_BYTES;
    if constexpr (TMA) {
      if (!real || !elect_one()) return;
      barrier(k_block).arrive_expect_tx(STAGE_BYTES);
      tma_load(to, map, barrier(k_block), first_byte, first_row, HINT);
      if (SIDE_ROWS != PAIRS)
        tma_load(to + PAIRS * 128, map, barrier(k_block), first_byte, first_row + SIDE_ROWS, HINT);
    } else {
#pragma unroll 2
      for (int i = 0; real && i < 2 * PAIRS; i += 4) {
        const int row = first_row + i / PAIRS * SIDE_ROWS + i % PAIRS + lane_id() / 8;
        const int chunk = lane_id() % 8;
        const int byte = first_byte + 16 * chunk;
        cp_async(to + offset(i + lane_id() / 8, chunk), values + i64(row) * ROW_BYTES + byte,
                 row < end_row && (ROW_BYTES % 128 == 0 || byte < ROW_BYTES));
      }
      cp_async_commit();
    }
  }

  // Waits for a k-block, and gives its stage. A ring that holds all the k-blocks is never REFILLED.
  template <bool REFILLED>
  INLINE const u8* wait(int k_block) const {
    if constexpr (TMA) {
      barrier(k_block).wait(k_block / STAGES % 2);
    } else {
      cp_async_wait<REFILLED ? STAGES - 1 : 0>();
      __syncwarp();
    }
    return stages + k_block % STAGES * STAGE_BYTES;
  }

 private:
  INLINE Mbarrier barrier(int k_block) const { return {barriers + 8 * (k_block % STAGES)}; }
};
