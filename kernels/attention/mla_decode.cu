// Latent attention of the decode rows' absorbed queries, as parts for `merge_latent`. Constants: HEADS, STAGES.
//
// A block takes one share (x) for 16 heads (y), which are the product's rows. Each warp loads its own columns of the
// latents, and uses them twice: for its term of the scores, and as its values. It also takes eight of the
// tile's rotated keys, and a quarter of the work of turning the terms into weights.
#include "attention/kv_cache.cuh"
#include "attention/gemms.cuh"
#include "attention/split_kv.cuh"
#include "common/pdl.cuh"

constexpr int WARPS = 4, COLUMNS = LATENT / WARPS, EIGHTS = TILE_TOKENS / 8, LOADER = 32 * WARPS - 1;
constexpr int TOKEN_BYTES = in_cache(plane_bytes(LATENT, 1)), OWN_BYTES = plane_bytes(COLUMNS, 8);
constexpr int KEYS_START = TOKEN_BYTES * TILE_TOKENS, STAGE_BYTES = KEYS_START + plane_bytes(ROTARY, TILE_TOKENS);
static_assert(EIGHTS == WARPS);
// With more heads, other blocks want the same tiles.
constexpr Keep KEEP = HEADS <= 16 ? Keep::BRIEFLY : Keep::NORMALLY;

// A tile in the cache. Its first tokens, in eights, are from earlier steps alone and may load ahead of the wait.
struct Source {
  const u8 *latents, *keys;
  int early;

  INLINE Source(const u8* cache, const Cursor& tile) : early(min(tile.first_new(), TILE_TOKENS) & ~7) {
    const u8* page = cache + i64(tile.page) * LATENT_PAGE_BYTES;
    latents = page + TOKEN_BYTES * (tile.first_token & PAGE_TOKENS - 1);
    keys = page + ROTARY_START + plane_bytes(ROTARY, tile.first_token & PAGE_TOKENS - 1);
  }

  // What `warp` uses of the tokens from `first` to before `end`, with zeros from `real` on.
  INLINE void copy(u32 stage, int warp, int first, int end, int real) const {
#pragma unroll 1
    for (int token = first; token < end; token += 8) {
      const int own = TOKEN_BYTES * token + warp * in_cache(OWN_BYTES), key = plane_bytes(ROTARY, token);
      copy_eight<COLUMNS, bool(FP8_CACHE)>(stage + own, latents + own, real - token);
      if (token == 8 * warp) copy_eight<ROTARY>(stage + KEYS_START + key, keys + key, real - token);
    }
  }

  // For one thread.
  INLINE void load_early(u32 stage, Barrier landed) const {
    landed.arrive_expecting(STAGE_BYTES / TILE_TOKENS * early);
    if (early > 0) {
      load_bytes(stage, latents, TOKEN_BYTES * early, landed, KEEP);
      load_bytes(stage + KEYS_START, keys, plane_bytes(ROTARY, early), landed, KEEP);
    }
    if (early < TILE_TOKENS) {
      prefetch_l2(latents + TOKEN_BYTES * early, TOKEN_BYTES * 8);
      prefetch_l2(keys + plane_bytes(ROTARY, early), plane_bytes(ROTARY, 8));
    }
  }
};

// A warp's columns of a tile of latents.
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
struct Absorbed {
  uint4 pieces[RUNS][2] = {};

  INLINE void load(const bf16* absorbed, int row, int first_head, int first_column) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = min(first_head + 8 * half + lane_id() / 4, HEADS - 1);
      const bf16* query = absorbed + (row * HEADS + head) * (LATENT + ROTARY) + first_column;
#pragma unroll
      for (int run = 0; run < RUNS; ++run) pieces[run][half] = load_piece(query, 4 * run + lane_id() % 4);
    }
  }

  // Multiplying by one makes the assembler arrange the registers here, and not again before every product.
  INLINE void into(u32 (&operands)[2 * RUNS][4]) const {
    constexpr bf16x2 ONES = 0x3f803f80;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) set_operands(operands + 2 * run, pieces[run][0], pieces[run][1]);
#pragma unroll
    for (int i = 0; i < 8 * RUNS; ++i) operands[i / 4][i % 4] = multiply(operands[i / 4][i % 4], ONES);
  }
};

// What the warps hand each other, by eight tokens and by lane of the product.
struct Exchange {
  float4 terms[WARPS + 1][EIGHTS][32 + 4];  // the last is the rotated keys'
  uint4 weights[EIGHTS / 2][32];
  float2 shrinks[8], factors[8];  // for an upper and a lower row

  // Sixteen lanes take a pair of rows. At a part's end they also write its totals, from `log_totals` on.
  INLINE void weigh(Softmax<2, 16>& softmax, const Cursor& tile, float scale, float* log_totals, int heads) {
    const int g = threadIdx.x / 16, eight = threadIdx.x / 4 % 4, lane = 4 * g + threadIdx.x % 4;
    float scores[4] = {};
#pragma unroll
    for (int from = 0; from <= WARPS; ++from) {
      const float4 term = terms[from][eight][lane];
      scores[0] += term.x, scores[1] += term.y, scores[2] += term.z, scores[3] += term.w;
    }
    const int last = tile.position - tile.first_token - 8 * eight;
    mask(scores, last, last);
    softmax.weigh(scores, scale);
    reinterpret_cast<uint2*>(&weights[eight / 2][lane])[eight % 2] = {pack(scores[0], scores[1]),
                                                                      pack(scores[2], scores[3])};
    shrinks[g] = {softmax.shrink[0], softmax.shrink[1]};
    if (!tile.ends_part()) return;
    const float totals[] = {warp_sum<16>(softmax.total[0]), warp_sum<16>(softmax.total[1])};
    factors[g] = {__fdividef(1.0f, totals[0]), __fdividef(1.0f, totals[1])};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (g + 8 * half < heads) log_totals[g + 8 * half] = softmax.peak[half] + __log2f(totals[half]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    mla_decode(Step step, Parts parts, const bf16* absorbed, const u8* cache, float scale) {
  extern __shared__ __align__(128) u8 stages[];  // and then any widened tile of latents
  __shared__ Exchange exchange;
  __shared__ Landings<STAGES> landings;
  pdl_launch_dependents();
  const int share = blockIdx.x, first_head = 16 * blockIdx.y, heads = min(HEADS - first_head, 16);
  const int warp = warp_id(), lane = lane_id();
  Cursor tile(step, parts, share), ahead = tile;
  // Block zero stays, so that someone waits.
  if (tile.tiles_left <= 0 && share > 0) return;

  const auto stage_of = [&](u32 index) { return shared_address(stages) + index % STAGES * STAGE_BYTES; };
  const auto latents_of = [&](u32 index) {
    return FP8_CACHE ? shared_address(stages) + STAGES * STAGE_BYTES : stage_of(index);
  };
  const auto load_ahead = [&](int index) {
    if ((!HOPPER || threadIdx.x == LOADER) && ahead.tiles_left > 0) {
      const Source source(cache, ahead);
      if constexpr (HOPPER) {
        source.load_early(stage_of(index), landings.of(index));
      } else {
        source.copy(stage_of(index), warp, 0, source.early, TILE_TOKENS);
      }
      ahead.advance(step);
    }
    if constexpr (!HOPPER) commit_copies();
  };
  if (HOPPER && threadIdx.x == LOADER) landings.init();
  __syncthreads();
#pragma unroll 1
  for (int index = 0; index < STAGES; ++index) load_ahead(index);
  pdl_wait();

  for (int index = 0; tile.tiles_left > 0;) {
    Absorbed<COLUMNS / RUN> raw;
    Absorbed<ROTARY / RUN> raw_rotary;
    raw.load(absorbed, tile.row, first_head, warp * COLUMNS);
    raw_rotary.load(absorbed, tile.row, first_head, LATENT);

    // Until the tile is whole. `absorb` has put this step's tokens in the cache.
    const auto complete = [&] {
      if (tile.first_new() < TILE_TOKENS) {
        const Source source(cache, tile);
        source.copy(stage_of(index), warp, source.early, TILE_TOKENS, tile.end_new());
        commit_copies();
        wait_for_copies<0>();
      }
      if constexpr (HOPPER) {
        landings.wait(index);
      } else {
        wait_for_copies<STAGES - 1>();
      }
      __syncwarp();
      if constexpr (FP8_CACHE) widen_own(stages + STAGES * STAGE_BYTES, stages + index % STAGES * STAGE_BYTES, warp);
    };
    complete();
    u32 query[COLUMNS / 16][4], rotary_query[ROTARY / 16][4];
    raw.into(query);
    raw_rotary.into(rotary_query);

    const int first_result = (share + tile.row) * HEADS + first_head;
    Softmax<2, 16> softmax;
    float sums[COLUMNS / 2] = {};
    for (bool ended = false; !ended;) {
      const u32 latents = latents_of(index) + warp * OWN_BYTES;
      float scores[4 * EIGHTS] = {};
      add_dots<COLUMNS, LATENT>(scores, query, latents);
      float of_keys[4] = {};
      add_dots<ROTARY>(of_keys, rotary_query, stage_of(index) + KEYS_START + plane_bytes(ROTARY, 8 * warp));
      exchange.terms[WARPS][warp][lane] = {of_keys[0], of_keys[1], of_keys[2], of_keys[3]};
#pragma unroll
      for (int i = 0; i < 4 * EIGHTS; i += 4) {
        exchange.terms[warp][i / 4][lane] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
      }
      __syncthreads();
      // Every warp has now left the tile before.
      if (HOPPER && index > 0) load_ahead(index - 1 + STAGES);
      exchange.weigh(softmax, tile, scale, parts.log_totals + first_result, heads);
      __syncthreads();

      const float2 shrinks = exchange.shrinks[lane / 4];
#pragma unroll
      for (int i = 0; i < COLUMNS / 2; ++i) sums[i] *= half_of(i) ? shrinks.y : shrinks.x;
      const uint4 early = exchange.weights[0][lane], late = exchange.weights[1][lane];
      const u32 weights[][4] = {{early.x, early.y, early.z, early.w}, {late.x, late.y, late.z, late.w}};
      add_weighted<COLUMNS, LATENT>(sums, weights, latents);

      ended = tile.ends_part();
      if (ended) {
        const float2 factors = exchange.factors[lane / 4];
        bf16* upper = parts.values + i64(first_result + lane / 4) * LATENT + warp * COLUMNS;
        if (lane / 4 < heads) store_sums(upper, sums, 0, factors.x);
        if (lane / 4 + 8 < heads) store_sums(upper + 8 * LATENT, sums, 1, factors.y);
      }
      __syncwarp();
      if (!HOPPER) load_ahead(index + STAGES);
      ++index;
      tile.advance(step);
      if (!ended) complete();
    }
  }
}
