// MLA decode on `mma.sync`: paged split-KV attention of the absorbed queries over the latents. It leaves partial
// results for `mla_merge.cu`.
// Constants: HEADS, STAGES, TMA, and those of `split_kv.cuh`.
//
// A block takes one split (x) for 16 heads (y), which are the MMA's rows. Each warp loads its own columns of the
// latents, and uses them twice: as K for its term of the scores, and as V. It also takes eight of the tile's RoPE keys,
// and a quarter of the softmax.
#include "attention/kv_cache.cuh"
#include "attention/gemms.cuh"
#include "attention/paged_plane.cuh"
#include "attention/split_kv.cuh"
#include "common/pdl.cuh"

constexpr int QUERY_WIDTH = KV_LORA_RANK + (HAS_ROPE_KEYS ? QK_ROPE_HEAD_DIM : 0);
constexpr int WARPS = 4;
constexpr int COLUMNS = KV_LORA_RANK / WARPS;
constexpr int EIGHTS = TILE_TOKENS / 8;
constexpr int LOADER = 32 * WARPS - 1;
constexpr int TOKEN_BYTES = in_cache(plane_bytes(KV_LORA_RANK, 1));
constexpr int OWN_BYTES = plane_bytes(COLUMNS, 8);
constexpr int KEYS_START = TOKEN_BYTES * TILE_TOKENS;
constexpr int STAGE_BYTES = KEYS_START + plane_bytes(QK_ROPE_HEAD_DIM, TILE_TOKENS);
static_assert(EIGHTS == WARPS && !FOLDS && !(GATHERS && TMA));
// With more than 16 heads, other blocks read the same tiles from L2.
constexpr CacheHint CACHE_HINT = HEADS <= 16 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;

// A tile in the KV cache. Its first `early` tokens, a multiple of eight, are earlier steps' and may load ahead of the
// PDL wait.
struct TileSource {
  const u8 *latents, *keys;
  int early;

  INLINE TileSource(const u8* cache, const TileCursor& tile) : early(min(tile.first_new(), TILE_TOKENS) & ~7) {
    const u8* page = cache + i64(tile.page) * MLA_PAGE_BYTES;
    latents = page + TOKEN_BYTES * (tile.first_token & PAGE_TOKENS - 1);
    keys = page + ROPE_KEYS_START + plane_bytes(QK_ROPE_HEAD_DIM, tile.first_token & PAGE_TOKENS - 1);
  }

  // Copies what `warp` uses of the tokens from `first` to before `end`, with zeros from `real` on.
  INLINE void copy(u32 stage, int warp, int first, int end, int real) const {
#pragma unroll 1
    for (int token = first; token < end; token += 8) {
      const int own = TOKEN_BYTES * token + warp * in_cache(OWN_BYTES);
      const int key = plane_bytes(QK_ROPE_HEAD_DIM, token);
      copy_eight<COLUMNS, bool(FP8_KV_CACHE)>(stage + own, latents + own, real - token);
      if (token == 8 * warp) copy_eight<QK_ROPE_HEAD_DIM>(stage + KEYS_START + key, keys + key, real - token);
    }
  }

  // One thread loads the early tokens with TMA, and prefetches the next eight into L2.
  INLINE void load_early(u32 stage, Mbarrier landed) const {
    landed.arrive_expect_tx(STAGE_BYTES / TILE_TOKENS * early);
    if (early > 0) {
      tma_load_1d(stage, latents, TOKEN_BYTES * early, landed, CACHE_HINT);
      tma_load_1d(stage + KEYS_START, keys, plane_bytes(QK_ROPE_HEAD_DIM, early), landed, CACHE_HINT);
    }
    if (early < TILE_TOKENS) {
      prefetch_l2(latents + TOKEN_BYTES * early, TOKEN_BYTES * 8);
      prefetch_l2(keys + plane_bytes(QK_ROPE_HEAD_DIM, early), plane_bytes(QK_ROPE_HEAD_DIM, 8));
    }
  }
};

// Gathers what `warp` uses of four of a tile's selected tokens, if they `are_wanted`. Each lane names one of the
// tile's, and zeros stand for a row of -1.
INLINE void gather_four(u32 stage, const u8* cache, int own_cache_row, int warp, int first, auto are_wanted) {
  const int token = first + lane_id() / 8;
  const int cache_row = __shfl_sync(ALL_LANES, own_cache_row, token);
  if (!are_wanted(token, cache_row)) return;
  const u8* page = cache + i64(max(cache_row, 0) / PAGE_TOKENS) * MLA_PAGE_BYTES;
  const int in_page = cache_row & PAGE_TOKENS - 1;
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 8 * PIECE) {
    const int piece = (warp * COLUMNS + column) / PIECE + lane_id() % 8;
    const u32 to = stage + in_cache(piece_offset<KV_LORA_RANK>(token, piece));
    const u8* from = HAS_ROPE_KEYS ? page + in_cache(piece_offset<KV_LORA_RANK>(in_page, piece))
                                   : cache + i64(max(cache_row, 0)) * KIB + 16 * piece;
    FP8_KV_CACHE ? cp_async_8(to, from, cache_row >= 0) : cp_async(to, from, cache_row >= 0);
  }
  if (!HAS_ROPE_KEYS || first / 8 != warp) return;
  cp_async(stage + KEYS_START + piece_offset<QK_ROPE_HEAD_DIM>(token, lane_id() % 8),
           page + ROPE_KEYS_START + piece_offset<QK_ROPE_HEAD_DIM>(in_page, lane_id() % 8), cache_row >= 0);
}

// All of a tile but the tokens that may be this step's.
INLINE void gather_cached(u32 stage, const u8* cache, const TileCursor& tile, int warp) {
  const auto gather = [&](auto are_wanted) {
#pragma unroll
    for (int first = 0; first < TILE_TOKENS; first += 4) gather_four(stage, cache, tile.page, warp, first, are_wanted);
  };
  // Most tiles have none, and a branch for each four would cost a prompt a tenth of its time.
  if (!HAS_ROPE_KEYS || tile.first_new() >= TILE_TOKENS) return gather([](int, int) { return true; });
  gather([&](int token, int cache_row) { return token < tile.first_new() || cache_row < 0; });
}

INLINE void gather_new(u32 stage, const u8* cache, const TileCursor& tile, int warp) {
  const auto is_new = [&](int token, int cache_row) { return token >= tile.first_new() && cache_row >= 0; };
#pragma unroll 1
  for (int first = tile.first_new() & ~3; first < tile.end_new(); first += 4) {
    gather_four(stage, cache, tile.page, warp, first, is_new);
  }
}

// Widens a warp's columns of a tile of FP8 latents to bf16.
INLINE void widen_own(u8* to, const u8* from, int warp) {
#pragma unroll 2
  for (int eight = 0; eight < EIGHTS; ++eight) {
    const int at = (eight * WARPS + warp) * OWN_BYTES;
    widen_together<OWN_BYTES, 32>(to + at, from + at / 2);
  }
  __syncwarp();
}

// RUNS runs of a warp's 16 queries, from `first_head` on. Spare rows repeat the last head.
template <int RUNS>
struct AbsorbedQueries {
  uint4 pieces[RUNS][2] = {};

  INLINE void load(const bf16* absorbed, int row, int first_head, int first_column) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = min(first_head + 8 * half + lane_id() / 4, HEADS - 1);
      const bf16* query = absorbed + (row * HEADS + head) * QUERY_WIDTH + first_column;
#pragma unroll
      for (int run = 0; run < RUNS; ++run) pieces[run][half] = load_piece(query, 4 * run + lane_id() % 4);
    }
  }

  // Multiplying by one makes the assembler arrange the registers here, and not again before every MMA.
  INLINE void into(u32 (&operands)[2 * RUNS][4]) const {
    constexpr bf16x2 ONES = 0x3f803f80;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) set_a_fragments(operands + 2 * run, pieces[run][0], pieces[run][1]);
#pragma unroll
    for (int i = 0; i < 8 * RUNS; ++i) operands[i / 4][i % 4] = multiply(operands[i / 4][i % 4], ONES);
  }
};

// What the warps hand each other, indexed by group of eight tokens and by lane of the MMA.
struct Exchange {
  float4 terms[WARPS + 1][EIGHTS][32 + 4];  // the last is the RoPE keys' term
  uint4 probs[EIGHTS / 2][32];
  float2 corrections[8], factors[8];  // for an upper and a lower row

  // The online softmax of one tile, with sixteen lanes for each pair of rows. At the end of a partial result they also
  // write its LSE.
  INLINE void update(OnlineSoftmax<2, 16>& softmax, const TileCursor& tile, float scale, float kv_scale, float* lse,
                     int heads) {
    const int g = threadIdx.x / 16;
    const int eight = threadIdx.x / 4 % 4;
    const int lane = 4 * g + threadIdx.x % 4;
    float scores[4] = {};
#pragma unroll
    for (int from = 0; from <= WARPS; ++from) {
      const float4 term = terms[from][eight][lane];
      scores[0] += term.x, scores[1] += term.y, scores[2] += term.z, scores[3] += term.w;
    }
    const int last = tile.position - tile.first_token - 8 * eight;
    causal_mask(scores, last, last);
    softmax.update(scores, scale);
    reinterpret_cast<uint2*>(&probs[eight / 2][lane])[eight % 2] = {pack(scores[0], scores[1]),
                                                                    pack(scores[2], scores[3])};
    corrections[g] = {softmax.correction[0], softmax.correction[1]};
    if (!tile.ends_partial()) return;
    const float row_sums[] = {warp_sum<16>(softmax.row_sum[0]), warp_sum<16>(softmax.row_sum[1])};
    const float value_scale = FP8_KV_CACHE ? kv_scale : 1.0f;
    factors[g] = {__fdividef(value_scale, row_sums[0]), __fdividef(value_scale, row_sums[1])};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (g + 8 * half < heads) lse[g + 8 * half] = softmax.row_max[half] + __log2f(row_sums[half]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    mla_decode(BatchParams batch, SplitKvParams split_kv, const bf16* absorbed, const u8* cache, float scale,
               float kv_scale) {
  extern __shared__ __align__(128) u8 stages[];  // with FP8, one bf16 tile of latents follows
  __shared__ Exchange exchange;
  __shared__ TileBarriers<STAGES> tile_barriers;
  pdl_launch_dependents();
  const int split = blockIdx.x;
  const int first_head = 16 * blockIdx.y;
  const int heads = min(HEADS - first_head, 16);
  const int warp = warp_id();
  const int lane = lane_id();
  TileCursor tile(batch, split_kv, split), ahead = tile;
  // Split zero stays even with no work, since PDL needs some thread to wait.
  if (tile.tiles_left <= 0 && split > 0) return;

  const auto stage_of = [&](u32 index) { return shared_address(stages) + index % STAGES * STAGE_BYTES; };
  const auto latents_of = [&](u32 index) {
    return FP8_KV_CACHE ? shared_address(stages) + STAGES * STAGE_BYTES : stage_of(index);
  };
  const auto load_ahead = [&](int index) {
    if ((!TMA || threadIdx.x == LOADER) && ahead.tiles_left > 0) {
      const TileSource source(cache, ahead);
      if constexpr (GATHERS) {
        gather_cached(stage_of(index), cache, ahead, warp);
      } else if constexpr (TMA) {
        source.load_early(stage_of(index), tile_barriers.of(index));
      } else {
        source.copy(stage_of(index), warp, 0, source.early, TILE_TOKENS);
      }
      ahead.advance(batch);
    }
    if constexpr (!TMA) cp_async_commit();
  };
  if (TMA && threadIdx.x == LOADER) tile_barriers.init();
  __syncthreads();
#pragma unroll 1
  for (int index = 0; index < STAGES; ++index) load_ahead(index);
  pdl_wait();

  for (int index = 0; tile.tiles_left > 0;) {
    AbsorbedQueries<COLUMNS / RUN> raw;
    AbsorbedQueries<QK_ROPE_HEAD_DIM / RUN> raw_rope;
    raw.load(absorbed, tile.row, first_head, warp * COLUMNS);
    if constexpr (HAS_ROPE_KEYS) raw_rope.load(absorbed, tile.row, first_head, KV_LORA_RANK);

    // Waits for the tile, and adds this step's tokens, which `mla_absorb.cu` has put in the KV cache.
    const auto complete = [&] {
      if (HAS_ROPE_KEYS && tile.first_new() < TILE_TOKENS) {
        if constexpr (GATHERS) {
          gather_new(stage_of(index), cache, tile, warp);
        } else {
          const TileSource source(cache, tile);
          source.copy(stage_of(index), warp, source.early, TILE_TOKENS, tile.end_new());
        }
        cp_async_commit();
        cp_async_wait<0>();
      }
      if constexpr (TMA) {
        tile_barriers.wait(index);
      } else {
        cp_async_wait<STAGES - 1>();
      }
      __syncwarp();
      if constexpr (FP8_KV_CACHE) widen_own(stages + STAGES * STAGE_BYTES, stages + index % STAGES * STAGE_BYTES, warp);
    };
    complete();
    u32 query[COLUMNS / 16][4], rope_query[QK_ROPE_HEAD_DIM / 16][4];
    raw.into(query);
    raw_rope.into(rope_query);

    const int first_result = (split + tile.row) * HEADS + first_head;
    OnlineSoftmax<2, 16> softmax;
    float sums[COLUMNS / 2] = {};
    for (bool ended = false; !ended;) {
      const u32 latents = latents_of(index) + warp * OWN_BYTES;
      float scores[4 * EIGHTS] = {};
      gemm_qk<COLUMNS, KV_LORA_RANK>(scores, query, latents);
      float of_keys[4] = {};
      if constexpr (HAS_ROPE_KEYS) {
        gemm_qk<QK_ROPE_HEAD_DIM>(of_keys, rope_query,
                                  stage_of(index) + KEYS_START + plane_bytes(QK_ROPE_HEAD_DIM, 8 * warp));
      }
      exchange.terms[WARPS][warp][lane] = {of_keys[0], of_keys[1], of_keys[2], of_keys[3]};
#pragma unroll
      for (int i = 0; i < 4 * EIGHTS; i += 4) {
        exchange.terms[warp][i / 4][lane] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
      }
      __syncthreads();
      // Every warp has now left the tile before.
      if (TMA && index > 0) load_ahead(index - 1 + STAGES);
      exchange.update(softmax, tile, scale, kv_scale, split_kv.lse + first_result, heads);
      __syncthreads();

      const float2 corrections = exchange.corrections[lane / 4];
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; ++i) sums[i] *= half_of(i) ? corrections.y : corrections.x;
      const uint4 early = exchange.probs[0][lane], late = exchange.probs[1][lane];
      const u32 probs[][4] = {{early.x, early.y, early.z, early.w}, {late.x, late.y, late.z, late.w}};
      gemm_pv<COLUMNS, KV_LORA_RANK>(sums, probs, latents);

      ended = tile.ends_partial();
      if (ended) {
        const float2 factors = exchange.factors[lane / 4];
        bf16* upper = split_kv.outputs + i64(first_result + lane / 4) * KV_LORA_RANK + warp * COLUMNS;
        if (lane / 4 < heads) store_sums(upper, sums, 0, factors.x);
        if (lane / 4 + 8 < heads) store_sums(upper + 8 * KV_LORA_RANK, sums, 1, factors.y);
      }
      __syncwarp();
      if (!TMA) load_ahead(index + STAGES);
      ++index;
      tile.advance(batch);
      if (!ended) complete();
    }
  }
}
