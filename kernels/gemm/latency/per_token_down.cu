// The second product after `by_token_gate_up`, and the sum over a token's experts:
// out[token] = sum over slots of in[pair] x weight^T. SPLIT_K warps take each slot.
// Constants: those of stream.cuh and choose.cuh. Grid: (tokens, blocks of row pairs).
#include "gemm/latency/mainloop.cuh"
#include "moe/topk.cuh"

static_assert(!GATED && TOKENS == 1 && ROW_WARPS == 1 && SUMMED == EXPERTS_PER_TOKEN * SPLIT_K);

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    per_token_down(const __grid_constant__ TensorMap map, Weight weight, Router router, const bf16* in, bf16* out) {
  __shared__ int experts[32];
  const int token = blockIdx.x, warp = warp_id(), slot = warp / SPLIT_K, first = blockIdx.y * BLOCK_PAIRS;
  Stream stream(map, warp % SPLIT_K, [&](int) { return in + i64(token * EXPERTS_PER_TOKEN + slot) * K; });
  // The router ended before the first product let this one start.
  if (warp == 0) {
    Chooser chooser(router, token);
    experts[lane_id()] = chooser.group(router, chooser.choose(router.logits_of(token)));
  }
  __syncthreads();
  if (experts[slot] >= 0) stream.request_weights(weight, experts[slot], first);
  pdl_wait();
  // Any sooner, and the next layer's weights would take bandwidth from these.
  pdl_launch_dependents();
  if (experts[slot] >= 0) {
    stream.request_inputs();
    stream.multiply();
  } else {
    Stream::leave_zeros();
  }
  Stream::finish([&](int, int pair, float2 sums) { store_pair(out + i64(token) * N, first + pair, sums, 1.0f); });
}
