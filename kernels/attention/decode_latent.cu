// Latent attention of the decode rows' absorbed queries, as parts for `merge_latent`. Constants: HEADS, STAGES.
//
// A block takes one share (x) for 16 heads (y), which are the product's rows. Each warp loads a quarter of the latent's
// columns, and uses them twice: for its term of the scores, and as its values. It also takes the rotated keys of a
// quarter of the tokens. So the warps meet only to add the scores up.
#include "attention/products.cuh"
#include "attention/shares.cuh"
#include "common/launch.cuh"

constexpr int WARPS = 4, COLUMNS = LATENT / WARPS, KEY_TOKENS = TILE_TOKENS / WARPS, SCORES = TILE_TOKENS / 2;
constexpr int LATENT_BYTES = plane_bytes(COLUMNS, TILE_TOKENS), STAGE_BYTES = LATENT_BYTES + ATOM_BYTES;
static_assert(KEY_TOKENS == 8);

// Where this warp's latents and keys of a tile lie in the cache.
struct Source {
  const u8 *latents, *keys;

  INLINE Source(const u8* cache, const Cursor& tile, int warp) {
    const u8* page = cache + i64(tile.page) * LATENT_PAGE_BYTES;
    const int token = tile.first_token % PAGE_TOKENS;
    latents = page + plane_bytes(LATENT, token) + warp * plane_bytes(COLUMNS, 8);
    keys = page + plane_bytes(LATENT) + plane_bytes(ROTARY, token + KEY_TOKENS * warp);
  }

  INLINE void copy_cached(u32 stage, const Cursor& tile, int warp) const {
    copy_tokens<LATENT, COLUMNS, TILE_TOKENS>(stage, latents, tile.first_new());
    copy_tokens<ROTARY, ROTARY, KEY_TOKENS>(stage + LATENT_BYTES, keys, tile.first_new() - KEY_TOKENS * warp);
  }

  INLINE void copy_new(u32 stage, const Cursor& tile, int warp) const {
    const int piece = lane_id();
#pragma unroll 1
    for (int token = tile.first_new(); token < tile.end_new(); ++token) {
      const u32 key = piece_offset<ROTARY>(token % KEY_TOKENS, piece);
      if (piece < COLUMNS / PIECE) {
        copy_async(stage + piece_offset<COLUMNS>(token, piece), latents + piece_offset<LATENT>(token, piece));
      }
      if (piece < ROTARY / PIECE && token / KEY_TOKENS == warp) copy_async(stage + LATENT_BYTES + key, keys + key);
    }
  }
};

// RUNS runs of a warp's 16 queries, from `first_head` on. Spare rows repeat the last head.
template <int RUNS>
struct Absorbed {
  uint4 pieces[RUNS][2];

  INLINE Absorbed(const bf16* absorbed, int row, int first_head, int first_column) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = min(first_head + 8 * half + lane_id() / 4, HEADS - 1);
      const bf16* query = absorbed + (i64(row) * HEADS + head) * (LATENT + ROTARY) + first_column;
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

// Gives every warp the whole scores.
INLINE void add_across_warps(float (&scores)[SCORES], const float (&of_keys)[4], int warp) {
  __shared__ float4 terms[WARPS + 1][SCORES / 4][32];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SCORES; i += 4)
    terms[warp][i / 4][lane_id()] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
  terms[WARPS][warp][lane_id()] = {of_keys[0], of_keys[1], of_keys[2], of_keys[3]};
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SCORES; i += 4) {
    float4 sum = terms[WARPS][i / 4][lane_id()];
#pragma unroll
    for (int from = 0; from < WARPS; ++from) {
      const float4 term = terms[from][i / 4][lane_id()];
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    scores[i] = sum.x, scores[i + 1] = sum.y, scores[i + 2] = sum.z, scores[i + 3] = sum.w;
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    decode_latent(Step step, Parts parts, const bf16* absorbed, const u8* cache, float scale) {
  extern __shared__ __align__(128) u8 stages[];  // [warp, stage]
  let_next_start();
  const int share = blockIdx.x, first_head = 16 * blockIdx.y, heads = min(HEADS - first_head, 16), warp = warp_id();
  Cursor tile(step, parts, share), ahead = tile;
  // Block zero stays, so that someone waits.
  if (tile.tiles_left <= 0 && share > 0) return;

  const u32 own_stages = shared_address(stages) + warp * STAGES * STAGE_BYTES;
  const auto load_ahead = [&](int stage) {
    if (ahead.tiles_left > 0) {
      Source(cache, ahead, warp).copy_cached(own_stages + stage * STAGE_BYTES, ahead, warp);
      ahead.advance(step);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES; ++stage) load_ahead(stage);
  wait_for_inputs();

  for (int stage = 0; tile.tiles_left > 0;) {
    const Absorbed<COLUMNS / RUN> raw(absorbed, tile.row, first_head, warp * COLUMNS);
    const Absorbed<ROTARY / RUN> raw_rotary(absorbed, tile.row, first_head, LATENT);

    // Until the tile is whole. `absorb` has put this step's tokens in the cache.
    const auto complete = [&] {
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      if (tile.first_new() >= tile.end_new()) return;
      Source(cache, tile, warp).copy_new(own_stages + stage * STAGE_BYTES, tile, warp);
      commit_copies();
      wait_for_copies<0>();
      __syncwarp();
    };
    complete();
    u32 query[COLUMNS / 16][4], rotary_query[ROTARY / 16][4];
    raw.into(query);
    raw_rotary.into(rotary_query);

    Softmax<> softmax;
    float sums[COLUMNS / 2] = {};
    for (bool ended = false; !ended;) {
      const u32 latents = own_stages + stage * STAGE_BYTES;
      float scores[SCORES] = {}, of_keys[4] = {};
      add_dots<ROTARY>(of_keys, rotary_query, latents + LATENT_BYTES);
      add_dots<COLUMNS>(scores, query, latents);
      add_across_warps(scores, of_keys, warp);
      mask(scores, tile.position - tile.first_token, tile.position - tile.first_token);
      softmax.weigh(scores, scale);
      softmax.rescale(sums);
      u32 weights[TILE_TOKENS / 16][4];
      pack_weights(weights, scores);
      add_weighted<COLUMNS>(sums, weights, latents);
      __syncwarp();
      load_ahead(stage);
      stage = (stage + 1) % STAGES;

      ended = tile.ends_part();
      if (ended) store_part<HEADS, LATENT>(parts, share + tile.row, first_head, heads, warp * COLUMNS, softmax, sums);
      tile.advance(step);
      if (!ended) complete();
    }
  }
}
