// Writes each token's experts and their weights, [tokens, SLOTS]. A warp takes a token.
#include "common/launch.cuh"
#include "moe/choose.cuh"

extern "C" __global__ void route(Router router, int* experts, float* weights, int tokens) {
  let_next_start();
  const int token = blockIdx.x * (blockDim.x / 32) + warp_id();
  if (token >= tokens) return;
  Chooser chooser(router, token);
  wait_for_inputs();
  const int expert = chooser.choose(router.logits_of(token));
  const float weight = chooser.weight(router, expert);
  if (lane_id() < SLOTS) {
    experts[token * SLOTS + lane_id()] = chooser.group(router, expert);
    weights[token * SLOTS + lane_id()] = weight;
  }
}
