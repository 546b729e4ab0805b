// Sorts (token, expert) pairs by expert, and pads each expert's to whole tiles, as vLLM's `moe_align_block_size` does.
// `ExpertTiles` in Rust describes the result.
// Constants: MATRICES (this rank's experts, shared ones included), THREADS.
//
// Each block counts all the pairs, which spares a barrier between blocks, and then places its own share of them. The
// order within an expert may vary from run to run, but no row's result depends on it.
#pragma once
#include "common/prefix_sum.cuh"

static_assert(MATRICES <= THREADS, "a thread takes an expert");

struct ExpertTilesParams {
  int* tile_count;
  int2* tiles;
  int *pairs, *places;
  int tile_tokens, max_tiles, fill_step;
};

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
  __shared__ int before[MATRICES], onward[MATRICES], next_index[MATRICES];
  __shared__ int2 first_tiles_and_fills[MATRICES];
  const auto [tile_count, tiles, pairs, places, tile_tokens, max_tiles, fill_step] = sorted;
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
  const uint2 tile_sums = block_prefix_sum<THREADS / 32>(own_tiles);
  const int first_tile = tile_sums.x - own_tiles, all_tiles = tile_sums.y;
  // The pairs in each of the expert's tiles but the last.
  const int fill = own_tiles > 1 ? min(ceil_div(rows, own_tiles * fill_step) * fill_step, tile_tokens) : tile_tokens;
  if (expert < MATRICES) next_index[expert] = before[expert], first_tiles_and_fills[expert] = {first_tile, fill};
  for (int i = 0; expert % gridDim.x == blockIdx.x && i < own_tiles; ++i) {
    const int count = min(rows - i * fill, fill);
    tiles[first_tile + i] = {expert, count};
    for (int row = count; row < tile_tokens; ++row) pairs[(first_tile + i) * tile_tokens + row] = -1;
  }
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) *tile_count = all_tiles;
    for (int tile = all_tiles + threadIdx.x; tile < max_tiles; tile += THREADS) tiles[tile] = {0, 0};
  }
  __syncthreads();

  for (int pair = begin + threadIdx.x; pair < end; pair += THREADS) {
    int row = -1;
    if (const int chosen = experts[pair]; chosen >= 0) {
      const auto [first, each] = first_tiles_and_fills[chosen];
      const u32 index = atomicAdd(&next_index[chosen], 1);
      row = first * tile_tokens + index + (each < tile_tokens ? index / each * (tile_tokens - each) : 0);
      pairs[row] = pair;
    }
    places[pair] = row;
  }
}
