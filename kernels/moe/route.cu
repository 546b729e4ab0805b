// MoE top-k routing: writes each token's experts and their routing weights, [tokens, EXPERTS_PER_TOKEN]. A warp takes a
// token.
// Constants: those of `topk.cuh`.
#include "common/pdl.cuh"
#include "moe/topk.cuh"

extern "C" __global__ void route(RouterParams router, int* experts, float* weights, int tokens) {
  pdl_launch_dependents();
  const int token = blockIdx.x * (blockDim.x / 32) + warp_id();
  if (token >= tokens) return;
  TopK top_k(router, token);
  pdl_wait();
  const int expert = top_k.select(router.logits_of(token));
  const float weight = top_k.weight(router, expert);
  if (lane_id() < EXPERTS_PER_TOKEN) {
    experts[token * EXPERTS_PER_TOKEN + lane_id()] = top_k.local_index(router, expert);
    weights[token * EXPERTS_PER_TOKEN + lane_id()] = weight;
  }
}
