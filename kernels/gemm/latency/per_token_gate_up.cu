// The experts' first product for so few tokens that sorting them would not pay. Each block routes its own token:
// out[pair] = routing weight x SwiGLU(in[token] x weight^T). Constants: those of stream.cuh and choose.cuh.
// Grid: (pairs, blocks of row pairs), so that tokens which share an expert read it together, through L2.
#include "gemm/latency/mainloop.cuh"
#include "moe/topk.cuh"

static_assert(GATED && TOKENS == 1);

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    per_token_gate_up(const __grid_constant__ TensorMap map, Weight weight, Router router, const bf16* in, int in_stride,
                     bf16* out) {
  __shared__ int chosen_group;
  __shared__ float routing_weight;
  const int token = blockIdx.x / EXPERTS_PER_TOKEN, slot = blockIdx.x % EXPERTS_PER_TOKEN, warp = warp_id(), first = blockIdx.y * BLOCK_PAIRS;
  const bool routed = slot < TOP_K;
  if constexpr (TMA) prefetch_map(map);
  Stream stream(map, warp % SPLIT_K, [&](int) { return in + i64(token) * in_stride; });
  Chooser chooser(router, token);
  // A shared expert is known without the router, so its weights load while that runs.
  if (!routed) stream.request_weights(weight, LOCAL_EXPERTS + slot - TOP_K, first + warp / SPLIT_K * WARP_PAIRS);
  pdl_wait();
  // Only now, so that the second product can route without waiting.
  pdl_launch_dependents();
  stream.request_inputs();
  const int expert = routed && warp == 0 ? chooser.choose(router.logits_of(token)) : 0;
  if (routed) {
    if (warp == 0 && lane_id() == slot) chosen_group = chooser.group(router, expert);
    __syncthreads();
    if (chosen_group < 0) return;
    stream.request_weights(weight, chosen_group, first + warp / SPLIT_K * WARP_PAIRS);
  }
  if (warp == 0) {
    const float ours = routed ? chooser.weight(router, expert) : 1.0f;
    if (lane_id() == slot) routing_weight = ours;
  }
  stream.multiply();
  Stream::finish([&](int, int pair, float2 sums) {
    store_pair(out + i64(blockIdx.x) * (N / 2), first + pair, sums, routing_weight);
  });
}
