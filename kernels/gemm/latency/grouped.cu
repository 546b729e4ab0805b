// One product of the experts, for tiles of pairs that `sort_by_expert.cu` sorted. Constants: those of stream.cuh; EXPERTS_PER_TOKEN.
// GATED: out[pair] = routing weight x SwiGLU(in[token] x weight^T). Otherwise: out[sorted row] = in[pair] x weight^T.
// Grid: for each tile, its blocks of row pairs.
#include "gemm/latency/mainloop.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    grouped(const __grid_constant__ TensorMap map, Weight weight, const int2* tiles, const int* pairs,
              const float* routing_weights, const bf16* in, int in_stride, bf16* out) {
  __shared__ int tile_pairs[TOKENS];
  __shared__ float gains[TOKENS];
  // The gated product holds the other back until the tiles are known, so that one can read them without waiting.
  if (GATED) pdl_wait();
  pdl_launch_dependents();
  constexpr int ROW_BLOCKS = ceil_div(N, 2 * BLOCK_PAIRS);
  const int first_row = blockIdx.x / ROW_BLOCKS * TOKENS;
  const int2 tile = __ldcg(tiles + blockIdx.x / ROW_BLOCKS);
  const int own_pair = __ldcg(pairs + first_row + lane_id() % TOKENS), expert = tile.x, rows = tile.y;
  // Either test would do. With both, neither load is put off until the other has returned.
  if (min(rows - 1, __shfl_sync(ALL_LANES, own_pair, 0)) < 0) {
    if (!GATED && blockIdx.x == 0) pdl_wait();
    return;
  }
  const int warp = warp_id(), first = blockIdx.x % ROW_BLOCKS * BLOCK_PAIRS;
  Stream stream(map, warp % SPLIT_K, [&](int row) {
    const int pair = __shfl_sync(ALL_LANES, own_pair, row);
    return pair < 0 ? nullptr : in + i64(GATED ? pair / EXPERTS_PER_TOKEN : pair) * in_stride;
  });
  const float own_gain = GATED && own_pair >= 0 ? load_constant(routing_weights + own_pair) : 1.0f;
  if (GATED) stream.request_inputs();
  stream.request_weights(weight, expert, first + warp / SPLIT_K * WARP_PAIRS);
  if (!GATED) pdl_wait(), stream.request_inputs();
  stream.multiply();

  if (!GATED && SUMMED == 1 && N % (2 * BLOCK_PAIRS) == 0) {
    return Stream::store_unsplit(out + i64(first_row) * N, first + warp * WARP_PAIRS, rows);
  }
  if (threadIdx.x < TOKENS) tile_pairs[threadIdx.x] = own_pair, gains[threadIdx.x] = own_gain;
  Stream::finish([&](int row, int pair, float2 sums) {
    if (row >= rows) return;
    store_pair(out + (GATED ? i64(tile_pairs[row]) * (N / 2) : i64(first_row + row) * N), first + pair, sums,
               gains[row]);
  });
}
