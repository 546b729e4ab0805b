// The experts' first product for so few tokens that sorting them would not pay. Each block routes its own token:
// out[pair] = routing weight x SwiGLU(in[token] x weight^T). Constants: those of stream.cuh and choose.cuh.
// Grid: (pairs, blocks of row pairs), so that tokens which share an expert read it together, through L2.
#include "common/ahead.cuh"
#include "gemm/stream.cuh"
#include "moe/choose.cuh"

static_assert(GATED && TOKENS == 1);

// `down` is the first expert's second matrix, to be prefetched, or is empty.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    by_token_gate_up(const __grid_constant__ TensorMap map, Weight weight, Router router, const bf16* in, int in_stride,
                     bf16* out, Ahead down) {
  __shared__ int chosen_group;
  __shared__ float routing_weight;
  const int token = blockIdx.x / SLOTS, slot = blockIdx.x % SLOTS, warp = warp_id(), first = blockIdx.y * BLOCK_PAIRS;
  if constexpr (TMA) prefetch_map(map);
  // A shared expert is known without the router, so its weights load while that runs.
  const bool routed = slot < TOP_K;
  const Chooser chooser(router, token);
  int expert = 0;
  if (routed && warp == 0) {
    wait_for_inputs();
    expert = chooser.choose(router, token);
    if (lane_id() == slot) chosen_group = chooser.group(router, expert);
  }
  __syncthreads();
  const int group = routed ? chosen_group : HELD + slot - TOP_K;
  if (group < 0) return;
  Stream stream(map, weight, group, first + warp / SPLIT * WARP_PAIRS, warp % SPLIT);
  // Only now, so that the second product can route without waiting.
  wait_for_inputs();
  let_next_start();
  if (warp == 0) {
    const float ours = chooser.weight(router, token, expert);
    if (lane_id() == slot) routing_weight = ours;
  }
  stream.multiply({in + i64(token) * in_stride});
  if (warp == WARPS - 1) Ahead{down.start + group * down.bytes, down.bytes}.prefetch(blockIdx.y, gridDim.y);
  Stream::finish([&](int, int pair, float2 sums) {
    store_pair(out + i64(blockIdx.x) * (N / 2), first + pair, sums, routing_weight);
  });
}
