// The MoE sort by expert, into padded tiles, of the (token, expert) pairs that `route.cu` wrote.
// Constants: those of `sort.cuh`.
#include "common/pdl.cuh"
#include "moe/sort.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    sort_by_expert(ExpertTilesParams sorted, const int* experts, int pair_count) {
  pdl_launch_dependents();
  sort_pairs(sorted, pair_count, [&] { return pdl_wait(), experts; });
}
