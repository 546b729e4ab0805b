// MLA's KV cache append for one token: the RMSNorm of its latent, and RoPE of its key.
#pragma once
#include "attention/kv_cache.cuh"
#include "attention/rope.cuh"
#include "attention/batch.cuh"
#include "common/pdl.cuh"

struct MlaAppendParams {
  StridedRows rows;  // KV_LORA_RANK values, then QK_ROPE_HEAD_DIM
  const float* norm_weight;
  float epsilon;
  float kv_scale;
};

// A warp stores the row's latent and RoPE key, and clears the page's later tokens before `end`. It calls `pdl_wait`
// itself.
INLINE void store_latent_row(const BatchParams& batch, const MlaAppendParams& latents, u8* cache, int row, int end) {
  const int cache_row = batch.cache_rows[row];
  const int key_piece = lane_id() % (QK_ROPE_HEAD_DIM / PIECE);
  float4 weights[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    weights[i / 2][i % 2] = reinterpret_cast<const float4*>(latents.norm_weight)[i / 2 * 64 + 2 * lane_id() + i % 2];
  }
  CosSin<4> cos_sin;
  cos_sin.load(batch.rotations + i64(row) * (QK_ROPE_HEAD_DIM / 2), 4 * key_piece);
  if constexpr (FP8_KV_CACHE) cos_sin.divide(latents.kv_scale);
  pdl_wait();
  if (cache_row < 0) return;

  const uint4 pieces[] = {load_piece(latents.rows[row], lane_id()), load_piece(latents.rows[row], 32 + lane_id()),
                          load_piece(latents.rows[row] + KV_LORA_RANK, key_piece)};
  float values[2][PIECE];
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    unpack(pieces[i], values[i]);
#pragma unroll
    for (float value : values[i]) squares += value * value;
  }
  const float factor = rsqrtf(warp_sum(squares) / KV_LORA_RANK + latents.epsilon);
  CachedPiece cached[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int j = 0; j < PIECE; ++j) values[i][j] *= factor * reinterpret_cast<const float*>(weights[i])[j];
    cached[i] = to_cached(stored_order(pack(values[i])), latents.kv_scale);
  }
  uint4 rope_key = stored_order(rotate_interleaved(pieces[2], cos_sin));

  u8* page = cache + i64(cache_row / PAGE_TOKENS) * MLA_PAGE_BYTES;
  int token = cache_row % PAGE_TOKENS;
  do {
    store_cached(page, piece_offset<KV_LORA_RANK>(token, lane_id()), cached[0]);
    store_cached(page, piece_offset<KV_LORA_RANK>(token, 32 + lane_id()), cached[1]);
    u8* key = page + ROPE_KEYS_START + piece_offset<QK_ROPE_HEAD_DIM>(token, key_piece);
    if (lane_id() == key_piece) *reinterpret_cast<uint4*>(key) = rope_key;
    rope_key = {};
    cached[0] = cached[1] = {};
  } while (++token < end);
}
