// Grouped-query attention of the decode rows, as parts for `merge_grouped`. It also writes their KV to the cache.
// Constants: KV_HEADS, GROUP, HEAD_DIM, STAGES.
//
// A block is one warp, with one share (x) of one KV head (y); the group's query heads are the product's rows. Earlier
// steps' tokens load ahead of the wait. This step's come straight from the projections, so no block waits for another.
#include "attention/gqa.cuh"
#include "attention/gemms.cuh"
#include "attention/queries.cuh"
#include "attention/split_kv.cuh"
#include "common/pdl.cuh"

constexpr int HALVES = ceil_div(GROUP, 8), TILE_BYTES = plane_bytes(HEAD_DIM, TILE_TOKENS);
constexpr int LOAD_BYTES = in_cache(TILE_BYTES), VALUES_START = in_cache(plane_bytes(HEAD_DIM));
static_assert(HALVES <= 2);

extern "C" __global__ void __launch_bounds__(32, 1)
    gqa_decode(Step step, Parts parts, Rows queries, Rows keys, Rows values, u8* cache, float scale) {
  extern __shared__ __align__(128) u8 stages[];  // each a tile of keys and one of values; then any widened pair
  __shared__ Landings<STAGES> landings;
  pdl_launch_dependents();
  const int share = blockIdx.x, kv_head = blockIdx.y;
  Cursor tile(step, parts, share), ahead = tile;
  // Block zero stays, so that someone waits.
  if (tile.tiles_left <= 0 && share > 0) return;

  const auto stage_of = [&](u32 index) { return stages + index % STAGES * 2 * LOAD_BYTES; };
  const auto pair_of = [&](u32 index) { return FP8_CACHE ? stages + STAGES * 2 * LOAD_BYTES : stage_of(index); };
  const auto load_ahead = [&](int index) {
    if (ahead.tiles_left > 0) {
      const u8* from = head_planes(cache, ahead.page, kv_head);
      from += in_cache(plane_bytes(HEAD_DIM, 1)) * (ahead.first_token % PAGE_TOKENS);
      const u32 to = shared_address(stage_of(index));
      const bool in_bulk = HOPPER && ahead.first_new() >= TILE_TOKENS;
      if (HOPPER && lane_id() == 0) landings.of(index).arrive_expecting(in_bulk ? 2 * LOAD_BYTES : 0);
      if (!in_bulk) {
#pragma unroll 1
        for (int token = 0; token < TILE_TOKENS; token += 8) {
          const int at = in_cache(plane_bytes(HEAD_DIM, token)), real = ahead.first_new() - token;
          copy_eight<HEAD_DIM, bool(FP8_CACHE)>(to + at, from + at, real);
          copy_eight<HEAD_DIM, bool(FP8_CACHE)>(to + LOAD_BYTES + at, from + VALUES_START + at, real);
        }
      } else if (lane_id() == 0) {
        load_bytes(to, from, LOAD_BYTES, landings.of(index), Keep::BRIEFLY);
        load_bytes(to + LOAD_BYTES, from + VALUES_START, LOAD_BYTES, landings.of(index), Keep::BRIEFLY);
      }
      ahead.advance(step);
    }
    commit_copies();
  };
  if (HOPPER && lane_id() == 0) landings.init();
  __syncwarp();
#pragma unroll 1
  for (int index = 0; index < STAGES; ++index) load_ahead(index);

  // Until the tile is whole. A row's own token also goes to the cache.
  const auto complete = [&](int index) {
    if constexpr (HOPPER) landings.wait(index);
    wait_for_copies<STAGES - 1>();
    __syncwarp();
    if constexpr (FP8_CACHE) {
#pragma unroll 1
      for (int at = 0; at < 2 * TILE_BYTES; at += 4096) {
        widen_together<4096, 32>(pair_of(index) + at, stage_of(index) + at / 2);
      }
      __syncwarp();
    }
#pragma unroll 1
    for (int token = tile.first_new(); token < tile.end_new(); ++token) {
      const int row = tile.row - (tile.position - tile.first_token - token);
      NewPiece fresh(lane_id());
      fresh.load(step, keys, values, row, kv_head);
      const uint4 piece = fresh.as_stored();
      *reinterpret_cast<uint4*>(pair_of(index) + fresh.offset(token, TILE_TOKENS)) = as_cached(piece);
      u8* page = head_planes(cache, tile.page, kv_head);
      if (row == tile.row) store_cached(page, fresh.offset(tile.position % PAGE_TOKENS), piece);
    }
    __syncwarp();
  };

  for (int index = 0; tile.tiles_left > 0;) {
    Queries<HEAD_DIM, false, HALVES> raw;
#pragma unroll
    for (int half = 0; half < HALVES; ++half) raw.load_turns(half, step.rotations, tile.row);
    pdl_wait();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      raw.load(half, queries[tile.row] + (kv_head * GROUP + min(8 * half + lane_id() / 4, GROUP - 1)) * HEAD_DIM);
    }
    complete(index);
    u32 query[HEAD_DIM / 16][4];
    raw.rotate_into(query);

    Softmax<HALVES> softmax;
    float sums[HEAD_DIM / 2] = {};
    for (bool ended = false; !ended;) {
      const u32 planes = shared_address(pair_of(index));
      float scores[TILE_TOKENS / 2] = {};
      add_dots<HEAD_DIM>(scores, query, planes);
      mask(scores, tile.position - tile.first_token, tile.position - tile.first_token);
      softmax.weigh(scores, scale);
      softmax.rescale(sums);
      u32 weights[TILE_TOKENS / 16][4];
      pack_weights(weights, scores);
      add_weighted<HEAD_DIM>(sums, weights, planes + TILE_BYTES);
      __syncwarp();
      load_ahead(STAGES + index++);

      ended = tile.ends_part();
      if (ended)
        store_part<KV_HEADS * GROUP, HEAD_DIM>(parts, share + tile.row, kv_head * GROUP, GROUP, 0, softmax, sums);
      tile.advance(step);
      if (!ended) complete(index);
    }
  }
  pdl_wait();
}
