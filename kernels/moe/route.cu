// Writes each token's experts and their weights, [tokens, EXPERTS_PER_TOKEN]. A warp takes a token.
#include "common/pdl.cuh"
#include "moe/topk.cuh"

extern "C" __global__ void route(Router router, int* experts, float* weights, int tokens) {
  pdl_launch_dependents();
  const int token = blockIdx.x * (blockDim.x / 32) + warp_id();
  if (token >= tokens) return;
  Chooser chooser(router, token);
  pdl_wait();
  const int expert = chooser.choose(router.logits_of(token));
  const float weight = chooser.weight(router, expert);
  if (lane_id() < EXPERTS_PER_TOKEN) {
    experts[token * EXPERTS_PER_TOKEN + lane_id()] = chooser.group(router, expert);
    weights[token * EXPERTS_PER_TOKEN + lane_id()] = weight;
  }
}
