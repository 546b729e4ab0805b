// One warp's ring of weights in shared memory. A stage is 128 bytes of each of 2 x PAIRS rows, with the usual swizzle.
//
// With TMA the copy engine fills it, which streams a few percent faster than `cp.async` and leaves L2 to other data.
#pragma once
#include "common/memory.cuh"
#include "common/tma.cuh"
#include "common/warp.cuh"

// The rows are two runs of PAIRS, which start SIDE_ROWS apart, in a matrix of ROW_BYTES.
template <bool TMA, int PAIRS, int SIDE_ROWS, int ROW_BYTES, int STAGES>
struct WeightRing {
  static constexpr int STAGE_BYTES = 2 * PAIRS * 128;

  u8* const stages;
  const u32 barriers;  // one for each stage
  const TensorMap& map;
  const u8* values;
  int first_row, end_row;

  static INLINE int offset(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

  INLINE void init() const {
    if constexpr (TMA) {
      if (lane_id() < STAGES) barrier(lane_id()).init(1);
      publish_barriers();
      __syncwarp();
    }
  }

  INLINE void aim(const u8* matrix, int first, int end) { values = matrix, first_row = first, end_row = end; }

  // Every step calls this, in order, whether or not it is `real`. Rows past the end hold something finite.
  INLINE void fetch(int step, int first_byte, bool real) const {
    const u32 to = shared_address(stages) + step % STAGES * STAGE_BYTES;
    if constexpr (TMA) {
      if (!real || !elect_one()) return;
      barrier(step).arrive_expecting(STAGE_BYTES);
      load_tile(to, map, barrier(step), first_byte, first_row, Keep::BRIEFLY);
      if (SIDE_ROWS != PAIRS)
        load_tile(to + PAIRS * 128, map, barrier(step), first_byte, first_row + SIDE_ROWS, Keep::BRIEFLY);
    } else {
#pragma unroll 2
      for (int i = 0; real && i < 2 * PAIRS; i += 4) {
        const int row = first_row + i / PAIRS * SIDE_ROWS + i % PAIRS + lane_id() / 8, chunk = lane_id() % 8;
        copy_async(to + offset(i + lane_id() / 8, chunk), values + i64(row) * ROW_BYTES + first_byte + 16 * chunk,
                   row < end_row);
      }
      commit_copies();
    }
  }

  // A ring that holds all the steps is never refilled.
  template <bool REFILLED>
  INLINE const u8* wait(int step) const {
    if constexpr (TMA) {
      barrier(step).wait(step / STAGES % 2);
    } else {
      wait_for_copies<REFILLED ? STAGES - 1 : 0>();
      __syncwarp();
    }
    return stages + step % STAGES * STAGE_BYTES;
  }

 private:
  INLINE Barrier barrier(int step) const { return {barriers + 8 * (step % STAGES)}; }
};
