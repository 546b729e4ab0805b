// Sorts (token, expert) pairs by expert, and pads each expert's to whole tiles, as vLLM's `moe_align_block_size` does.
// `ExpertTiles` in Rust describes the result.
// Constants: MATRICES (this rank's experts, shared ones included), THREADS.
//
// Each block counts all the pairs, which spares a barrier between blocks, and then places its own share of them. The
// order within an expert may vary from run to run, but no row's result depends on it.
#pragma once
#include "common/warp.cuh"

static_assert(MATRICES <= THREADS, "a thread takes an expert");

struct ExpertTilesParams {
  int* tile_count;
  int2* tiles;
  int *pairs, *places;
  int tile_tokens, max_tiles;
};

// The sum of `value` over the threads before this one, and over them all.
INLINE int2 block_prefix_sum(int value) {
  __shared__ int warp_totals[THREADS / 32];
  int through = value;
#pragma unroll
  for (int offset = 1; offset < 32; offset *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, through, offset);
    if (lane_id() >= offset) through += earlier;
  }
  if (lane_id() == 31) warp_totals[threadIdx.x / 32] = through;
  __syncthreads();
  const int total = lane_id() < THREADS / 32 ? warp_totals[lane_id()] : 0;
  const int before_warp = __reduce_add_sync(ALL_LANES, lane_id() < threadIdx.x / 32 ? total : 0);
  return {before_warp + through - value, __reduce_add_sync(ALL_LANES, total)};
}

INLINE void count_pairs(const int* experts, int begin, int end, int* counts) {
#pragma unroll 8
  for (int pair = begin + threadIdx.x; pair < end; pair += THREADS) {
    const int expert = experts[pair];
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  }
}

// `find_experts()` gives each pair's expert, once the whole block can read them.
template <typename FindExperts>
INLINE void sort_pairs(const ExpertTilesParams& sorted, int pair_count, FindExperts find_experts) {
  __shared__ int before[MATRICES], onward[MATRICES], next_row[MATRICES];
  const auto [tile_count, tiles, pairs, places, tile_tokens, max_tiles] = sorted;
  const int expert = threadIdx.x;
  const int share = ceil_div(pair_count, gridDim.x);
  const int begin = min(blockIdx.x * share, pair_count), end = min(begin + share, pair_count);
  if (expert < MATRICES) before[expert] = onward[expert] = 0;
  __syncthreads();
  const int* experts = find_experts();
  count_pairs(experts, 0, begin, before);
  count_pairs(experts, begin, pair_count, onward);
  __syncthreads();

  const int rows = expert < MATRICES ? before[expert] + onward[expert] : 0;
  const int own_tiles = ceil_div(rows, tile_tokens);
  const auto [first_tile, all_tiles] = block_prefix_sum(own_tiles);
  if (expert < MATRICES) next_row[expert] = first_tile * tile_tokens + before[expert];
  if (expert % gridDim.x == blockIdx.x) {
    for (int i = 0; i < own_tiles; ++i) tiles[first_tile + i] = {expert, min(rows - i * tile_tokens, tile_tokens)};
    for (int row = rows; row < own_tiles * tile_tokens; ++row) pairs[first_tile * tile_tokens + row] = -1;
  }
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *tile_count = all_tiles;
    for (int tile = all_tiles + threadIdx.x; tile < max_tiles; tile += THREADS) tiles[tile] = {0, 0};
  }
  __syncthreads();

  for (int pair = begin + threadIdx.x; pair < end; pair += THREADS) {
    const int row = experts[pair] >= 0 ? atomicAdd(&next_row[experts[pair]], 1) : -1;
    if (row >= 0) pairs[row] = pair;
    places[pair] = row;
  }
}
