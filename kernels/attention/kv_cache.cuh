// A page of the KV cache, in bf16 or FP8. Constant: FP8_KV_CACHE.
//
// In FP8 a plane keeps its order and each value takes one E4M3 byte, so every offset is halved. MLA's RoPE keys stay
// bf16: they are a ninth of a token, and not normed.
#pragma once
#include "attention/fp8_kv.cuh"

// What some bytes of a bf16 plane come to in the cache.
constexpr int in_cache(int bytes) { return FP8_KV_CACHE ? bytes / 2 : bytes; }

// An MLA page is a plane of latents and then a plane of RoPE keys.
constexpr int ROPE_KEYS_START = in_cache(plane_bytes(KV_LORA_RANK));
constexpr int MLA_PAGE_BYTES = ROPE_KEYS_START + plane_bytes(QK_ROPE_HEAD_DIM);

// `offset` is where a bf16 plane would hold the piece.
INLINE void store_cached(u8* plane, u32 offset, uint4 piece) {
  if constexpr (FP8_KV_CACHE) {
    *reinterpret_cast<uint2*>(plane + offset / 2) = narrow(piece);
  } else {
    *reinterpret_cast<uint4*>(plane + offset) = piece;
  }
}

// What later steps will read of a piece.
INLINE uint4 as_cached(uint4 piece) {
  if constexpr (FP8_KV_CACHE) return widen(narrow(piece));
  return piece;
}
