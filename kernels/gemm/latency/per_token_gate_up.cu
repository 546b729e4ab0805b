// The experts' gate-up GEMV, fused with top-k routing, for so few tokens that sorting them would not pay:
// out[pair] = routing weight x SwiGLU(in[token] x weight^T). Constants: those of `mainloop.cuh` and `moe/topk.cuh`.
// Grid: (tokens, blocks), so that tokens which share an expert read it together, through L2.
#include "gemm/latency/mainloop.cuh"
#include "moe/topk.cuh"

static_assert(GATED && TOKENS == 1 && CLUSTER == 1);

// The down kernel's loads would take bandwidth from these, so it starts only this many k-blocks before the end, which
// leaves it time to route. In four bits it needs a longer start.
constexpr int DOWN_LEAD = 5;
constexpr int LAUNCH_AT = FOUR_BIT || WARP_K_BLOCKS <= DOWN_LEAD ? -1 : WARP_K_BLOCKS - DOWN_LEAD;

// The rows of all a token's experts are dealt round the blocks, so that a grid of one block an SM loads them evenly.
struct WarpRows {
  int slot, first_pair;

  INLINE explicit WarpRows(int row_warp) {
    const int index = row_warp * gridDim.y + blockIdx.y;
    slot = index % EXPERTS_PER_TOKEN, first_pair = index / EXPERTS_PER_TOKEN * WARP_PAIRS;
  }

  INLINE bool exist() const { return first_pair < N / 2; }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    per_token_gate_up(const __grid_constant__ TensorMap map, Weight weight, RouterParams router, const bf16* in,
                      int in_stride, bf16* out) {
  __shared__ int experts[32];
  __shared__ float routing_weights[32];
  const int token = blockIdx.x;
  const int warp = warp_id();
  const WarpRows own(warp / SPLIT_K);
  const bool is_shared = own.slot >= TOP_K && own.exist();
  if constexpr (TMA) prefetch_tensor_map(map);
  Mainloop mainloop(map, warp % SPLIT_K, [&](int) { return in + i64(token) * in_stride; });
  TopK top_k(router, token);
  // A shared expert is known without the router, so its weights load while that runs.
  if (is_shared) mainloop.request_weights(weight, LOCAL_EXPERTS + own.slot - TOP_K, own.first_pair);
  pdl_wait();
  // The down kernel starts only after this wait, so that it can route without one of its own.
  if (LAUNCH_AT < 0) pdl_launch_dependents();
  const int expert = warp == 0 ? top_k.select(router.logits_of(token)) : 0;
  if (warp == 0) experts[lane_id()] = top_k.local_index(router, expert);
  __syncthreads();
  const bool is_routed = own.slot < TOP_K && own.exist() && experts[own.slot] >= 0;
  if (is_routed) mainloop.request_weights(weight, experts[own.slot], own.first_pair);
  if (is_shared || is_routed) mainloop.request_inputs();
  if (warp == 0) routing_weights[lane_id()] = top_k.weight(router, expert);
  if (is_shared || is_routed) {
    mainloop.multiply<LAUNCH_AT>();
  } else {
    pdl_launch_dependents();
    Mainloop::leave_zeros();
  }
  Mainloop::finish([&](int, int pair, float2 sums) {
    const WarpRows rows(pair / WARP_PAIRS);
    if (!rows.exist() || experts[rows.slot] < 0) return;
    store_pair(out + i64(token * EXPERTS_PER_TOKEN + rows.slot) * (N / 2), rows.first_pair + pair % WARP_PAIRS, sums,
               routing_weights[rows.slot]);
  });
}
