// GQA decode: paged split-KV attention (flash-decoding), fused with RoPE and the append to the KV cache. It leaves
// partial results for `gqa_merge.cu`.
// Constants: KV_HEADS, GQA_GROUP, HEAD_DIM, STAGES, HOPPER.
//
// A block is one warp, with one split (x) of one KV head (y); the query heads of that KV head are the MMA's rows.
// Earlier steps' KV loads ahead of the PDL wait. This step's comes straight from the projections, so no block waits for
// another.
#include "attention/gqa.cuh"
#include "attention/gemms.cuh"
#include "attention/queries.cuh"
#include "attention/split_kv.cuh"
#include "common/pdl.cuh"

constexpr int HALVES = ceil_div(GQA_GROUP, 8);
constexpr int TILE_BYTES = plane_bytes(HEAD_DIM, TILE_TOKENS);
constexpr int LOAD_BYTES = in_cache(TILE_BYTES);
constexpr int VALUES_START = in_cache(plane_bytes(HEAD_DIM));
static_assert(HALVES <= 2);

// Writes a warp's partial result and its LSE: some columns from `first_column` on, of `heads` heads from `first_head`
// on.
template <int HEADS, int WIDTH, int HALVES, int COUNT>
INLINE void store_partial(const SplitKvParams& split_kv, int partial, int first_head, int heads, int first_column,
                          const OnlineSoftmax<HALVES>& softmax, const float (&sums)[COUNT], float value_scale) {
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
    const float row_sum = warp_sum<4>(softmax.row_sum[half]);
    const int head = 8 * half + lane_id() / 4;
    if (head >= heads) continue;
    const i64 at = i64(partial) * HEADS + first_head + head;
    store_sums(split_kv.outputs + at * WIDTH + first_column, sums, half,
               __fdividef(FP8_KV_CACHE ? value_scale : 1.0f, row_sum));
    if (first_column == 0 && lane_id() % 4 == 0) split_kv.lse[at] = softmax.row_max[half] + __log2f(row_sum);
  }
}

extern "C" __global__ void __launch_bounds__(32, 1)
    gqa_decode(BatchParams batch, SplitKvParams split_kv, StridedRows queries, StridedRows keys, StridedRows values,
               u8* cache, float scale, KvScales kv_scales) {
  extern __shared__ __align__(128) u8 stages[];  // each a K tile and a V tile; with FP8, one bf16 pair follows
  __shared__ TileBarriers<STAGES> tile_barriers;
  pdl_launch_dependents();
  const int split = blockIdx.x;
  const int kv_head = blockIdx.y;
  TileCursor tile(batch, split_kv, split), ahead = tile;
  // Split zero stays even with no work, since PDL needs some thread to wait.
  if (tile.tiles_left <= 0 && split > 0) return;

  const auto stage_of = [&](u32 index) { return stages + index % STAGES * 2 * LOAD_BYTES; };
  const auto pair_of = [&](u32 index) { return FP8_KV_CACHE ? stages + STAGES * 2 * LOAD_BYTES : stage_of(index); };
  const auto load_ahead = [&](int index) {
    if (ahead.tiles_left > 0) {
      const u8* from = head_planes(cache, ahead.page, kv_head);
      from += in_cache(plane_bytes(HEAD_DIM, 1)) * (ahead.first_token % PAGE_TOKENS);
      const u32 to = shared_address(stage_of(index));
      const bool in_bulk = HOPPER && ahead.first_new() >= TILE_TOKENS;
      if (HOPPER && lane_id() == 0) tile_barriers.of(index).arrive_expect_tx(in_bulk ? 2 * LOAD_BYTES : 0);
      if (!in_bulk) {
#pragma unroll 1
        for (int token = 0; token < TILE_TOKENS; token += 8) {
          const int at = in_cache(plane_bytes(HEAD_DIM, token));
          const int real = ahead.first_new() - token;
          copy_eight<HEAD_DIM, bool(FP8_KV_CACHE)>(to + at, from + at, real);
          copy_eight<HEAD_DIM, bool(FP8_KV_CACHE)>(to + LOAD_BYTES + at, from + VALUES_START + at, real);
        }
      } else if (lane_id() == 0) {
        tma_load_1d(to, from, LOAD_BYTES, tile_barriers.of(index), CacheHint::EVICT_FIRST);
        tma_load_1d(to + LOAD_BYTES, from + VALUES_START, LOAD_BYTES, tile_barriers.of(index), CacheHint::EVICT_FIRST);
      }
      ahead.advance(batch);
    }
    cp_async_commit();
  };
  if (HOPPER && lane_id() == 0) tile_barriers.init();
  __syncwarp();
#pragma unroll 1
  for (int index = 0; index < STAGES; ++index) load_ahead(index);

  // Waits for the tile, and adds this step's tokens to it. A row's own token also goes to the KV cache.
  const auto complete = [&](int index) {
    if constexpr (HOPPER) tile_barriers.wait(index);
    cp_async_wait<STAGES - 1>();
    __syncwarp();
    if constexpr (FP8_KV_CACHE) {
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
      fresh.load(batch, keys, values, row, kv_head);
      const CachedPiece piece = fresh.as_stored(kv_scales);
      *reinterpret_cast<uint4*>(pair_of(index) + fresh.offset(token, TILE_TOKENS)) = from_cached(piece);
      u8* page = head_planes(cache, tile.page, kv_head);
      if (row == tile.row) store_cached(page, fresh.offset(tile.position % PAGE_TOKENS), piece);
    }
    __syncwarp();
  };

  for (int index = 0; tile.tiles_left > 0;) {
    Queries<HEAD_DIM, false, HALVES> raw;
#pragma unroll
    for (int half = 0; half < HALVES; ++half) raw.load_cos_sin(half, batch.rotations, tile.row);
    pdl_wait();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      raw.load(half,
               queries[tile.row] + (kv_head * GQA_GROUP + min(8 * half + lane_id() / 4, GQA_GROUP - 1)) * HEAD_DIM);
    }
    complete(index);
    u32 query[HEAD_DIM / 16][4];
    raw.rotate_into(query);

    OnlineSoftmax<HALVES> softmax;
    float sums[HEAD_DIM / 2] = {};
    for (bool ended = false; !ended;) {
      const u32 planes = shared_address(pair_of(index));
      float scores[TILE_TOKENS / 2] = {};
      gemm_qk<HEAD_DIM>(scores, query, planes);
      causal_mask(scores, tile.position - tile.first_token, tile.position - tile.first_token);
      softmax.update(scores, scale);
      softmax.rescale(sums);
      u32 probs[TILE_TOKENS / 16][4];
      pack_probs(probs, scores);
      gemm_pv<HEAD_DIM>(sums, probs, planes + TILE_BYTES);
      __syncwarp();
      load_ahead(STAGES + index++);

      ended = tile.ends_partial();
      if (ended) {
        store_partial<KV_HEADS * GQA_GROUP, HEAD_DIM>(split_kv, split + tile.row, kv_head * GQA_GROUP, GQA_GROUP, 0,
                                                      softmax, sums, kv_scales.value);
      }
      tile.advance(batch);
      if (!ended) complete(index);
    }
  }
  pdl_wait();
}
