// `route` and `group` in one block, which has a warp for each token. Constants: those of choose.cuh and group.cuh.
#include "common/pdl.cuh"
#include "moe/topk.cuh"
#include "moe/sort.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    route_and_sort(Router router, int* experts, float* weights, int tokens, ExpertTiles groups) {
  __shared__ int chosen[THREADS / 32 * EXPERTS_PER_TOKEN];
  pdl_launch_dependents();
  const int token = warp_id(), pair = token * EXPERTS_PER_TOKEN + lane_id();
  Chooser chooser(router, min(token, tokens - 1));
  sort_pairs(groups, tokens * EXPERTS_PER_TOKEN, [&] {
    pdl_wait();
    if (token < tokens) {
      const int expert = chooser.choose(router.logits_of(token));
      const float weight = chooser.weight(router, expert);
      if (lane_id() < EXPERTS_PER_TOKEN) experts[pair] = chosen[pair] = chooser.group(router, expert), weights[pair] = weight;
    }
    __syncthreads();
    return chosen;
  });
}
