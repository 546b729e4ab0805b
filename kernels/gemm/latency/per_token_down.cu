// The experts' down GEMV after `per_token_gate_up.cu`, fused with top-k routing and the sum over a token's experts:
// out[token] = sum over its pairs of in[pair] x weight^T. SPLIT_K warps take each (token, expert) pair.
// Constants: those of `mainloop.cuh` and `moe/topk.cuh`. Grid: (tokens x CLUSTER, blocks of row pairs).
#include "gemm/latency/mainloop.cuh"
#include "moe/topk.cuh"

static_assert(!GATED && TOKENS == 1 && SUMMED == EXPERTS_PER_TOKEN * SPLIT_K);

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    per_token_down(const __grid_constant__ TensorMap map, Weight weight, RouterParams router, const bf16* in,
                   bf16* out) {
  __shared__ int experts[32];
  __shared__ float routing_weights[BIASED ? 32 : 1];
  const int token = blockIdx.x / CLUSTER;
  const int warp = warp_id();
  const int slot = warp % SUMMED / SPLIT_K;
  const int first = blockIdx.y * BLOCK_PAIRS;
  Mainloop mainloop(map, blockIdx.x % CLUSTER * SPLIT_K + warp % SPLIT_K,
                    [&](int) { return in + i64(token * EXPERTS_PER_TOKEN + slot) * K; });
  // The router's GEMM ended before the gate-up kernel let this one start, so its logits need no wait.
  if (warp == 0) {
    TopK top_k(router, token);
    const int expert = top_k.select(router.logits_of(token));
    experts[lane_id()] = top_k.local_index(router, expert);
    if constexpr (BIASED) routing_weights[lane_id()] = top_k.weight(router, expert);
  }
  __syncthreads();
  if (experts[slot] >= 0) mainloop.request_weights(weight, experts[slot], first + warp / SUMMED * WARP_PAIRS);
  pdl_wait();
  // Were the next kernel to start sooner, its weights would take bandwidth from these.
  pdl_launch_dependents();
  if (experts[slot] >= 0) {
    mainloop.request_inputs();
    if constexpr (BIASED) mainloop.weigh_bias(routing_weights[slot]);
    mainloop.multiply();
  } else {
    Mainloop::leave_zeros();
  }
  Mainloop::finish([&](int, int pair, float2 sums) { store_pair(out + i64(token) * N, first + pair, sums, 1.0f); });
}
