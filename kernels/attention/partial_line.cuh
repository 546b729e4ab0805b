// The partial results of a block's rows, laid end to end in *slots* and cut into tiles, so that a GEMM can take them as
// its columns. A padding row has one slot with nothing in it, so no tile meets more rows than it has slots.
#pragma once
#include "attention/merge.cuh"
#include "common/prefix_sum.cuh"

template <int WARPS, int MOST_ROWS>
struct PartialLine {
  static constexpr int NONE = -1;

  int first_partials[MOST_ROWS];  // or NONE
  int first_slots[MOST_ROWS + 1];
  u32 warp_totals[2][WARPS];

  // The whole block calls this, for the batch's rows from `begin` to before `end`.
  INLINE void lay_out(const BatchParams& batch, const SplitKvParams& split_kv, int begin, int end) {
    constexpr int OWN = MOST_ROWS / (32 * WARPS);
    static_assert(!SPLIT_BY_ROW && OWN * 32 * WARPS == MOST_ROWS);
    const int first = OWN * threadIdx.x;
    int tiles[OWN], own_tiles = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) own_tiles += tiles[i] = tiles_of(batch, begin + first + i);
    int start = tiles_before(batch, begin);
    const int split_size = split_tiles(split_kv, start + tiles_before(batch, batch.decodes, begin));
    start += block_prefix_sum(own_tiles, warp_totals[0]).x - own_tiles;

    int slots[OWN] = {}, own_slots = 0;
#pragma unroll
    for (int i = 0; i < OWN; start += tiles[i++]) {
      if (begin + first + i >= end) break;
      const RowPartials partials(batch, split_kv, split_size, begin + first + i, start);
      first_partials[first + i] = partials.count > 0 ? partials.first : NONE;
      own_slots += slots[i] = max(partials.count, 1);
    }
    int slot = block_prefix_sum(own_slots, warp_totals[1]).x - own_slots;
    if (threadIdx.x == 0) first_slots[0] = 0;
#pragma unroll
    for (int i = 0; i < OWN; ++i) first_slots[first + i + 1] = slot += slots[i];
    __syncthreads();
  }
};

// Walks through every SLOTS-th row of a line, a tile at a time. A tile has at most one of those rows.
template <int SLOTS>
struct LineCursor {
  int row;  // counted from the line's first

  // Calls `visit(slot in the tile, partial result)` for those of the row's that the tile has, in order. Moves on, and
  // gives true, if the row ends there.
  INLINE bool walk(const auto& line, const BatchParams& batch, int rows, int tile, const auto& visit) {
    if (row >= rows) return false;
    const int first = line.first_slots[row] - tile * SLOTS, end = line.first_slots[row + 1] - tile * SLOTS;
    const int partial = line.first_partials[row];
    if (partial != line.NONE) {
#pragma unroll 1
      for (int slot = max(first, 0); slot < min(end, SLOTS); ++slot) {
        visit(slot, partial + (slot - first) * fold_rows(batch));
      }
    }
    if (end <= SLOTS) row += SLOTS;
    return end <= SLOTS;
  }
};
