// The `latency` back end's grouped GEMM for MoE experts, over tiles of (token, expert) pairs that `moe/sort.cuh`
// sorted.
// GATED: out[pair] = routing weight x SwiGLU(in[token] x weight^T). Otherwise: out[sorted row] = in[pair] x weight^T.
// Constants: those of `mainloop.cuh`; EXPERTS_PER_TOKEN; TILE_ORDER. Grid: for each tile, its blocks of row pairs.
#include "gemm/latency/mainloop.cuh"

// `TileOrder` in Rust says what each order is for.
constexpr bool FROM_BOTH_ENDS = TILE_ORDER == 1, TWO_TILES = TILE_ORDER == 2;
constexpr int ROW_BLOCKS = ceil_div(N, 2 * BLOCK_PAIRS);
// The assembler would give two tiles more registers than one, and so an SM fewer blocks.
constexpr int BOUND_THREADS = greater(32 * WARPS, TWO_TILES ? 512 : 0);

struct ExpertTile {
  int first_row, expert, rows;
  int own_pair;  // of the token with this lane's number

  static INLINE ExpertTile load(const int2* tiles, const int* pairs, int index) {
    const int2 tile = __ldcg(tiles + index);
    return {index * TOKENS, tile.x, tile.y, __ldcg(pairs + index * TOKENS + lane_id() % TOKENS)};
  }
};

INLINE void multiply_tile(const TensorMap& map, Weight weight, ExpertTile tile, const float* routing_weights,
                          const bf16* in, int in_stride, bf16* out) {
  __shared__ int tile_pairs[TOKENS];
  __shared__ float gains[TOKENS];
  const int warp = warp_id();
  const int first = blockIdx.x % ROW_BLOCKS * BLOCK_PAIRS;
  Mainloop mainloop(map, warp % SPLIT_K, [&](int row) {
    const int pair = __shfl_sync(ALL_LANES, tile.own_pair, row);
    return pair < 0 ? nullptr : in + i64(GATED ? pair / EXPERTS_PER_TOKEN : pair) * in_stride;
  });
  const float own_gain =
      (GATED || BIASED) && tile.own_pair >= 0 ? load_constant(routing_weights + tile.own_pair) : 1.0f;
  if (GATED) mainloop.request_inputs();
  mainloop.request_weights(weight, tile.expert, first + warp / SPLIT_K * WARP_PAIRS);
  if (!GATED) pdl_wait(), mainloop.request_inputs(), mainloop.weigh_bias(own_gain);
  mainloop.multiply();

  if (!GATED && SUMMED == 1 && N % (2 * BLOCK_PAIRS) == 0) {
    return Mainloop::store_unsplit(out + i64(tile.first_row) * N, first + warp * WARP_PAIRS, tile.rows);
  }
  if (threadIdx.x < TOKENS) tile_pairs[threadIdx.x] = tile.own_pair, gains[threadIdx.x] = own_gain;
  Mainloop::finish([&](int row, int pair, float2 sums) {
    if (row >= tile.rows) return;
    store_pair(out + (GATED ? i64(tile_pairs[row]) * (N / 2) : i64(tile.first_row + row) * N), first + pair, sums,
               GATED ? gains[row] : 1.0f);
  });
}

extern "C" __global__ void __launch_bounds__(BOUND_THREADS, TWO_TILES)
    grouped(const __grid_constant__ TensorMap map, Weight weight, const int2* tiles, const int* pairs,
            const float* routing_weights, const bf16* in, int in_stride, bf16* out) {
  __shared__ ExpertTile later[TOKENS];
  // The gate-up GEMM holds the down GEMM back until the tiles are known, so that the latter can read them without
  // waiting.
  if (GATED) pdl_wait();
  pdl_launch_dependents();
  const int turn = blockIdx.x / ROW_BLOCKS, turns = gridDim.x / ROW_BLOCKS;
  const int from_both_ends = turn % 2 == 0 ? turn / 2 : turns - 1 - turn / 2;
  const auto tile = ExpertTile::load(tiles, pairs, FROM_BOTH_ENDS ? from_both_ends : turn);
  if (TWO_TILES && threadIdx.x < TOKENS) later[threadIdx.x] = ExpertTile::load(tiles, pairs, turns + turn);
  // An empty tile fails both tests. Using both keeps either load from being put off until the other has returned.
  if (min(tile.rows - 1, __shfl_sync(ALL_LANES, tile.own_pair, 0)) < 0) {
    if (!GATED && blockIdx.x == 0) pdl_wait();
    return;
  }
  multiply_tile(map, weight, tile, routing_weights, in, in_stride, out);
  if constexpr (TWO_TILES) {
    Mainloop::make_room_for_another();
    if (later[0].rows > 0) multiply_tile(map, weight, later[lane_id() % TOKENS], routing_weights, in, in_stride, out);
  }
}
