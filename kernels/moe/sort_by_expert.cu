// Sorts the pairs that `route` wrote. Constants: those of group.cuh.
#include "common/pdl.cuh"
#include "moe/sort.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) sort_by_expert(ExpertTiles groups, const int* experts, int pair_count) {
  pdl_launch_dependents();
  sort_pairs(groups, pair_count, [&] { return pdl_wait(), experts; });
}
