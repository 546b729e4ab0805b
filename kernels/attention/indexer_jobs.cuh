// Divides the indexer's scoring among the blocks, on the device, which alone knows the decode rows' contexts.
//
// Rows come in groups of BLOCK_ROWS, and a group's consecutive tokens of one sequence make a *fold*, which reads the
// keys once. The folds' contexts are laid end to end in tiles, and each block takes an equal split of that line.
#pragma once
#include "attention/indexer_scores.cuh"
#include "common/prefix_sum.cuh"

constexpr int TILE_KEYS = 64;

// Some tiles of one fold's context.
struct Job {
  int first_row, last_row;
  int first_tile, end_tile;
};

template <int BLOCK_ROWS>
struct Split {
  int first_row, first_tile, tiles;

  // The whole block calls this.
  template <int THREADS>
  static INLINE Split of_block(const BatchParams& batch) {
    __shared__ int2 found;
    const int share = ceil_div(batch.decodes, THREADS);
    int row = threadIdx.x * share;
    int own = 0;
#pragma unroll 4
    for (int i = 0; i < share; ++i) own += tiles_at(batch, row + i);
    const uint2 sums = block_prefix_sum<THREADS / 32>(own);
    const int length = ceil_div(sums.y, gridDim.x), start = blockIdx.x * length;
    if (start >= sums.y) return {};
    if (int tile = start - int(sums.x - own); 0 <= tile && tile < own) {
      for (; tile >= tiles_at(batch, row); ++row) tile -= tiles_at(batch, row);
      found = {row, tile};
    }
    __syncthreads();
    return {found.x, found.y, min(length, int(sums.y) - start)};
  }

  // A whole warp calls this.
  template <class Work>
  INLINE void for_each_job(const BatchParams& batch, Work work) const {
    int row = first_row, tile = first_tile;
#pragma unroll 1
    for (int left = tiles; left > 0; ++row, tile = 0) {
      u32 ends;
      while (!(ends = __ballot_sync(ALL_LANES, tiles_at(batch, row + lane_id()) > 0))) row += 32;
      row += __ffs(ends) - 1;
      const int earlier = row - 1 - lane_id();
      const int rows = __ffs(__ballot_sync(ALL_LANES, earlier < 0 || ends_fold(batch, earlier)));
      const int taken = min(ceil_div(context_of(batch, row), TILE_KEYS) - tile, left);
      work(Job{row + 1 - rows, row, tile, tile + taken});
      left -= taken;
    }
  }

 private:
  static_assert(BLOCK_ROWS <= 32, "a warp finds a fold's first row with one vote");

  static INLINE bool ends_fold(const BatchParams& batch, int row) {
    return (row + 1) % BLOCK_ROWS == 0 || row + 1 == batch.decodes || batch.slots[row + 1] != batch.slots[row] ||
           batch.positions[row + 1] != batch.positions[row] + 1;
  }

  // A fold's last row, whose context is the longest, stands for it on the line.
  static INLINE int tiles_at(const BatchParams& batch, int row) {
    if (row >= batch.decodes) return 0;
    const int context = context_of(batch, row);
    return context > TOP_K && ends_fold(batch, row) ? ceil_div(context, TILE_KEYS) : 0;
  }
};
