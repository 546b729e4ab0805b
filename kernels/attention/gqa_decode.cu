// GQA decode: paged split-KV attention (flash-decoding), fused with RoPE and the append to the KV cache. It leaves
// partial results for `gqa_merge.cu`.
// Constants: KV_HEADS, GQA_GROUP, HEAD_DIM, ROTARY_DIM, STAGES, TMA, and those of `split_kv.cuh`.
//
// A block is one warp, with one split (x) of one KV head (y); the MMA's rows are that KV head's query heads, for
// each row of a fold. Earlier steps' KV loads ahead of the PDL wait. This step's comes straight from the projections,
// so no block waits for another.
#include "attention/gqa.cuh"
#include "attention/gemms.cuh"
#include "attention/queries.cuh"
#include "attention/split_kv.cuh"
#include "common/pdl.cuh"

constexpr int HALVES = FOLDS ? 2 : ceil_div(GQA_GROUP, 8);
constexpr int TILE_BYTES = plane_bytes(HEAD_DIM, TILE_TOKENS);
constexpr int LOAD_BYTES = in_cache(TILE_BYTES);
constexpr int VALUES_START = in_cache(plane_bytes(HEAD_DIM));
static_assert(HALVES <= 2);

// A lane's upper or lower row of the MMA. Spare rows repeat one that is real.
struct FoldQuery {
  int in_fold, head;
  bool real;

  INLINE FoldQuery(const TileCursor& tile, int half) {
    const int index = 8 * half + lane_id() / 4;
    real = index < tile.rows * GQA_GROUP;
    in_fold = min(index / GQA_GROUP, tile.rows - 1);
    head = blockIdx.y * GQA_GROUP + index % GQA_GROUP;
  }
};

// Writes the fold's partial results, from number `partial` on, and their LSE.
INLINE void store_partials(const SplitKvParams& split_kv, const TileCursor& tile, int partial,
                           const OnlineSoftmax<HALVES>& softmax, const float (&sums)[HEAD_DIM / 2], float value_scale) {
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
    const float row_sum = warp_sum<4>(softmax.row_sum[half]);
    const FoldQuery query(tile, half);
    if (!query.real) continue;
    const i64 at = i64(partial + query.in_fold) * KV_HEADS * GQA_GROUP + query.head;
    // All of a split's keys may lie before a row's window.
    const float factor = WINDOW && row_sum == 0.0f ? 0.0f : __fdividef(FP8_KV_CACHE ? value_scale : 1.0f, row_sum);
    store_sums(split_kv.outputs + at * HEAD_DIM, sums, half, factor);
    if (lane_id() % 4 == 0) split_kv.lse[at] = softmax.row_max[half] + __log2f(row_sum);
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
      const bool in_bulk = TMA && ahead.first_new() >= TILE_TOKENS;
      if (TMA && lane_id() == 0) tile_barriers.of(index).arrive_expect_tx(in_bulk ? 2 * LOAD_BYTES : 0);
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
  if (TMA && lane_id() == 0) tile_barriers.init();
  __syncwarp();
#pragma unroll 1
  for (int index = 0; index < STAGES; ++index) load_ahead(index);

  // Waits for the tile, and adds this step's tokens to it. The fold's own tokens also go to the KV cache.
  const auto complete = [&](int index) {
    if constexpr (TMA) tile_barriers.wait(index);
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
      if (row >= tile.first_row()) store_cached(page, fresh.offset(tile.first_token % PAGE_TOKENS + token), piece);
    }
    __syncwarp();
  };

  for (int index = 0; tile.tiles_left > 0;) {
    const FoldQuery own[] = {{tile, 0}, {tile, 1}};
    Queries<HEAD_DIM, ROTARY_DIM, false, HALVES> raw;
#pragma unroll
    for (int half = 0; half < HALVES; ++half)
      raw.load_cos_sin(half, batch.rotations, tile.first_row() + own[half].in_fold);
    pdl_wait();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      raw.load(half, queries[tile.first_row() + own[half].in_fold] + own[half].head * HEAD_DIM);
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
      const int upper_last = tile.last_key(own[0].in_fold), lower_last = tile.last_key(own[1].in_fold);
      causal_mask(scores, upper_last, lower_last);
      if (WINDOW) window_mask(scores, upper_last + 1 - WINDOW, lower_last + 1 - WINDOW);
      softmax.update(scores, scale);
      softmax.rescale(sums);
      u32 probs[TILE_TOKENS / 16][4];
      pack_probs(probs, scores);
      gemm_pv<HEAD_DIM>(sums, probs, planes + TILE_BYTES);
      __syncwarp();
      load_ahead(STAGES + index++);

      ended = tile.ends_partial();
      if (ended) store_partials(split_kv, tile, tile.partial(batch, split), softmax, sums, kv_scales.value);
      tile.advance(batch);
      if (!ended) complete(index);
    }
  }
  pdl_wait();
}
