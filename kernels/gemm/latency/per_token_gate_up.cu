// The experts' gate-up GEMV, fused with top-k routing, for so few tokens that sorting them would not pay:
// out[pair] = routing weight x SwiGLU(in[token] x weight^T). Constants: those of `mainloop.cuh` and `moe/topk.cuh`.
// Grid: ((token, expert) pairs, blocks of row pairs), so that tokens which share an expert read it together, through
// L2.
#include "gemm/latency/mainloop.cuh"
#include "moe/topk.cuh"

static_assert(GATED && TOKENS == 1);

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    per_token_gate_up(const __grid_constant__ TensorMap map, Weight weight, RouterParams router, const bf16* in,
                      int in_stride, bf16* out) {
  __shared__ int local_expert;
  __shared__ float routing_weight;
  const int token = blockIdx.x / EXPERTS_PER_TOKEN;
  const int slot = blockIdx.x % EXPERTS_PER_TOKEN;
  const int warp = warp_id();
  const int first = blockIdx.y * BLOCK_PAIRS;
  const bool routed = slot < TOP_K;
  if constexpr (TMA) prefetch_tensor_map(map);
  Mainloop mainloop(map, warp % SPLIT_K, [&](int) { return in + i64(token) * in_stride; });
  TopK top_k(router, token);
  // A shared expert is known without the router, so its weights load while that runs.
  if (!routed) mainloop.request_weights(weight, LOCAL_EXPERTS + slot - TOP_K, first + warp / SPLIT_K * WARP_PAIRS);
  pdl_wait();
  // The down kernel starts only after this wait, so that it can route without one of its own.
  pdl_launch_dependents();
  mainloop.request_inputs();
  const int expert = routed && warp == 0 ? top_k.select(router.logits_of(token)) : 0;
  if (routed) {
    if (warp == 0 && lane_id() == slot) local_expert = top_k.local_index(router, expert);
    __syncthreads();
    if (local_expert < 0) return;
    mainloop.request_weights(weight, local_expert, first + warp / SPLIT_K * WARP_PAIRS);
  }
  if (warp == 0) {
    const float ours = routed ? top_k.weight(router, expert) : 1.0f;
    if (lane_id() == slot) routing_weight = ours;
  }
  mainloop.multiply();
  Mainloop::finish([&](int, int pair, float2 sums) {
    store_pair(out + i64(blockIdx.x) * (N / 2), first + pair, sums, routing_weight);
  });
}
