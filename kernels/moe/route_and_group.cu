// `route` and `group` in one block, which has a warp for each token. Constants: those of choose.cuh and group.cuh.
#include "common/launch.cuh"
#include "moe/choose.cuh"
#include "moe/group.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    route_and_group(Router router, int* experts, float* weights, int tokens, Groups groups) {
  __shared__ int chosen[THREADS / 32 * SLOTS];
  let_next_start();
  const int token = warp_id(), pair = token * SLOTS + lane_id();
  Chooser chooser(router, min(token, tokens - 1));
  sort_pairs(groups, tokens * SLOTS, [&] {
    wait_for_inputs();
    if (token < tokens) {
      const int expert = chooser.choose(router.logits_of(token));
      const float weight = chooser.weight(router, expert);
      if (lane_id() < SLOTS) experts[pair] = chosen[pair] = chooser.group(router, expert), weights[pair] = weight;
    }
    __syncthreads();
    return chosen;
  });
}
