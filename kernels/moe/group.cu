// Sorts the pairs that `route` wrote. Constants: those of group.cuh.
#include "common/launch.cuh"
#include "moe/group.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) group(Groups groups, const int* experts, int pair_count) {
  let_next_start();
  sort_pairs(groups, pair_count, [&] { return wait_for_inputs(), experts; });
}
