// Puts a token of latent attention in the cache.
#pragma once
#include "attention/kv_cache.cuh"
#include "attention/rope.cuh"
#include "attention/batch.cuh"
#include "common/pdl.cuh"

struct NewLatents {
  Rows rows;  // LATENT values, then ROTARY
  const float* norm_weight;
  float epsilon;
};

// A warp norms the row's latent and rotates its key, and clears the page's later tokens before `end`.
// It waits for the inputs itself.
INLINE void store_latent_row(const Step& step, const NewLatents& latents, u8* cache, int row, int end) {
  const int cache_row = step.cache_rows[row], key_piece = lane_id() % (ROTARY / PIECE);
  float4 weights[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    weights[i / 2][i % 2] = reinterpret_cast<const float4*>(latents.norm_weight)[i / 2 * 64 + 2 * lane_id() + i % 2];
  }
  Turns<4> sequences;
  sequences.load(step.rotations + i64(row) * (ROTARY / 2), 4 * key_piece);
  pdl_wait();
  if (cache_row < 0) return;

  uint4 pieces[] = {load_piece(latents.rows[row], lane_id()), load_piece(latents.rows[row], 32 + lane_id()),
                    load_piece(latents.rows[row] + LATENT, key_piece)};
  float values[2][PIECE], squares = 0.0f;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    unpack(pieces[i], values[i]);
#pragma unroll
    for (float value : values[i]) squares += value * value;
  }
  const float factor = rsqrtf(warp_sum(squares) / LATENT + latents.epsilon);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int j = 0; j < PIECE; ++j) values[i][j] *= factor * reinterpret_cast<const float*>(weights[i])[j];
    pieces[i] = stored_order(pack(values[i]));
  }
  pieces[2] = stored_order(rotate_neighbours(pieces[2], sequences));

  u8* page = cache + i64(cache_row / PAGE_TOKENS) * LATENT_PAGE_BYTES;
  int token = cache_row % PAGE_TOKENS;
  do {
    store_cached(page, piece_offset<LATENT>(token, lane_id()), pieces[0]);
    store_cached(page, piece_offset<LATENT>(token, 32 + lane_id()), pieces[1]);
    u8* key = page + ROTARY_START + piece_offset<ROTARY>(token, key_piece);
    if (lane_id() == key_piece) *reinterpret_cast<uint4*>(key) = pieces[2];
    pieces[0] = pieces[1] = pieces[2] = {};
  } while (++token < end);
}
