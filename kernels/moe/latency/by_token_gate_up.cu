// The experts' first product for so few tokens that sorting them would not pay. Each block routes its own token:
// out[pair] = routing weight x SwiGLU(in[token] x weight^T). Constants: those of stream.cuh and choose.cuh.
// Grid: (pairs, blocks of row pairs), so that tokens which share an expert read it together, through L2.
#include "common/ahead.cuh"
#include "gemm/stream.cuh"
#include "moe/choose.cuh"

static_assert(GATED && TOKENS == 1);
constexpr int WARPS = SPLIT * ROW_WARPS;

// `down` is the first expert's second matrix, to be prefetched, or is empty.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    by_token_gate_up(Weight weight, Router router, const bf16* in, int in_stride, bf16* out, Ahead down) {
  __shared__ Route chosen;
  const int token = blockIdx.x / SLOTS, slot = blockIdx.x % SLOTS, warp = warp_id(), first = blockIdx.y * BLOCK_PAIRS;
  // A shared expert is known without the router, so its weights load while that runs.
  Route route = {HELD + slot - TOP_K, 1.0f};
  if (slot < TOP_K) {
    if (warp == 0) {
      const Chooser chooser(router, token);
      wait_for_inputs();
      const Route ours = chooser.choose(router, token);
      if (lane_id() == slot) chosen = ours;
    }
    __syncthreads();
    route = chosen;
    if (route.expert < 0) return;
  }
  Stream stream(weight.expert(route.expert), first + warp / SPLIT * WARP_PAIRS, warp % SPLIT);
  // Only now, so that the second product can route without waiting.
  wait_for_inputs();
  let_next_start();
  stream.multiply({in + i64(token) * in_stride});
  if (warp == WARPS - 1) Ahead{down.start + route.expert * down.bytes, down.bytes}.prefetch(blockIdx.y, gridDim.y);
  Stream::finish(
      [&](int, int pair, float2 sums) { store_pair(out + i64(blockIdx.x) * PAIRS, first + pair, sums, route.weight); });
}
