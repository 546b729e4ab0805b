// MoE top-k routing fused with the sort by expert, for a few tokens: one block, with a warp for each token.
// Constants: those of `topk.cuh` and `sort.cuh`.
#include "common/pdl.cuh"
#include "moe/topk.cuh"
#include "moe/sort.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    route_and_sort(RouterParams router, int* experts, float* weights, int tokens, ExpertTilesParams sorted) {
  __shared__ int chosen[THREADS / 32 * EXPERTS_PER_TOKEN];
  pdl_launch_dependents();
  const int token = warp_id();
  const int pair = token * EXPERTS_PER_TOKEN + lane_id();
  TopK top_k(router, min(token, tokens - 1));
  sort_pairs(sorted, tokens * EXPERTS_PER_TOKEN, [&] {
    pdl_wait();
    if (token < tokens) {
      const int expert = top_k.select(router.logits_of(token));
      const float weight = top_k.weight(router, expert);
      if (lane_id() < EXPERTS_PER_TOKEN)
        experts[pair] = chosen[pair] = top_k.local_index(router, expert), weights[pair] = weight;
    }
    __syncthreads();
    return chosen;
  });
}
