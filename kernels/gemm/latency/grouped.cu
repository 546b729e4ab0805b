// The `latency` back end's grouped GEMM for MoE experts, over tiles of (token, expert) pairs that `moe/sort.cuh`
// sorted.
// GATED: out[pair] = routing weight x SwiGLU(in[token] x weight^T). Otherwise: out[sorted row] = in[pair] x weight^T.
// Constants: those of `mainloop.cuh`; EXPERTS_PER_TOKEN. Grid: for each tile, its blocks of row pairs.
#include "gemm/latency/mainloop.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    grouped(const __grid_constant__ TensorMap map, Weight weight, const int2* tiles, const int* pairs,
            const float* routing_weights, const bf16* in, int in_stride, bf16* out) {
  __shared__ int tile_pairs[TOKENS];
  __shared__ float gains[TOKENS];
  // The gate-up GEMM holds the down GEMM back until the tiles are known, so that the latter can read them without
  // waiting.
  if (GATED) pdl_wait();
  pdl_launch_dependents();
  constexpr int ROW_BLOCKS = ceil_div(N, 2 * BLOCK_PAIRS);
  const int first_row = blockIdx.x / ROW_BLOCKS * TOKENS;
  const int2 tile = __ldcg(tiles + blockIdx.x / ROW_BLOCKS);
  const int own_pair = __ldcg(pairs + first_row + lane_id() % TOKENS);
  const int expert = tile.x;
  const int rows = tile.y;
  // An empty tile fails both tests. Using both keeps either load from being put off until the other has returned.
  if (min(rows - 1, __shfl_sync(ALL_LANES, own_pair, 0)) < 0) {
    if (!GATED && blockIdx.x == 0) pdl_wait();
    return;
  }
  const int warp = warp_id();
  const int first = blockIdx.x % ROW_BLOCKS * BLOCK_PAIRS;
  Mainloop mainloop(map, warp % SPLIT_K, [&](int row) {
    const int pair = __shfl_sync(ALL_LANES, own_pair, row);
    return pair < 0 ? nullptr : in + i64(GATED ? pair / EXPERTS_PER_TOKEN : pair) * in_stride;
  });
  const float own_gain = (GATED || BIASED) && own_pair >= 0 ? load_constant(routing_weights + own_pair) : 1.0f;
  if (GATED) mainloop.request_inputs();
  mainloop.request_weights(weight, expert, first + warp / SPLIT_K * WARP_PAIRS);
  if (!GATED) pdl_wait(), mainloop.request_inputs(), mainloop.weigh_bias(own_gain);
  mainloop.multiply();

  if (!GATED && SUMMED == 1 && N % (2 * BLOCK_PAIRS) == 0) {
    return Mainloop::store_unsplit(out + i64(first_row) * N, first + warp * WARP_PAIRS, rows);
  }
  if (threadIdx.x < TOKENS) tile_pairs[threadIdx.x] = own_pair, gains[threadIdx.x] = own_gain;
  Mainloop::finish([&](int row, int pair, float2 sums) {
    if (row >= rows) return;
    store_pair(out + (GATED ? i64(tile_pairs[row]) * (N / 2) : i64(first_row + row) * N), first + pair, sums,
               GATED ? gains[row] : 1.0f);
  });
}
