// A page of the KV cache, in bf16 or FP8. Constant: FP8_KV_CACHE.
//
// In FP8 a plane keeps its order and each value takes one E4M3 byte, so every offset is halved. MLA's RoPE keys stay
// bf16: they are a ninth of a token, and not normed.
//
// An FP8 cache holds each value divided by its layer's scale, and the main loops never multiply that back: the host
// folds the keys' scale into the softmax scale, and the values' joins the final division by the row sum. MLA's latent
// is both K and V, so it has one scale. Its RoPE key is divided by that too, so that both terms of a score share it.
#pragma once
#include "attention/fp8_kv.cuh"

// What some bytes of a bf16 plane come to in the cache.
constexpr int in_cache(int bytes) { return FP8_KV_CACHE ? bytes / 2 : bytes; }

// An MLA page is a plane of latents and then a plane of RoPE keys.
constexpr int ROPE_KEYS_START = in_cache(plane_bytes(KV_LORA_RANK));
constexpr int MLA_PAGE_BYTES = ROPE_KEYS_START + plane_bytes(QK_ROPE_HEAD_DIM);

// An FP8 KV cache's `k_scale` and `v_scale`.
struct KvScales {
  float key, value;
};

// A piece as the cache holds it. Only an FP8 cache has a scale.
INLINE auto to_cached(uint4 piece, float scale) {
  if constexpr (FP8_KV_CACHE) {
    return quantise(piece, scale);
  } else {
    return piece;
  }
}

using CachedPiece = decltype(to_cached({}, 1.0f));

// A cached piece as the MMAs read it: in bf16, and still divided by its scale.
INLINE uint4 from_cached(uint4 piece) { return piece; }
INLINE uint4 from_cached(uint2 bytes) { return widen(bytes); }

// `offset` is where a bf16 plane would hold the piece.
INLINE void store_cached(u8* plane, u32 offset, CachedPiece piece) {
  *reinterpret_cast<CachedPiece*>(plane + (FP8_KV_CACHE ? offset / 2 : offset)) = piece;
}
