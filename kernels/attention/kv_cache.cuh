// A page of the cache. Constant: FP8_CACHE.
//
// With it, a plane keeps its order and each value takes one E4M3 byte, so every offset is halved. Latent attention's
// rotated keys stay bf16: they are a ninth of a token, and not normed.
#pragma once
#include "attention/fp8_kv.cuh"

// What some bytes of a bf16 plane come to in the cache.
constexpr int in_cache(int bytes) { return FP8_CACHE ? bytes / 2 : bytes; }

// A page of latent attention is a plane of latents and one of rotated keys.
constexpr int ROTARY_START = in_cache(plane_bytes(LATENT)), LATENT_PAGE_BYTES = ROTARY_START + plane_bytes(ROTARY);

// `offset` is the piece's in a bf16 plane.
INLINE void store_cached(u8* plane, u32 offset, uint4 piece) {
  if constexpr (FP8_CACHE) {
    *reinterpret_cast<uint2*>(plane + offset / 2) = narrow(piece);
  } else {
    *reinterpret_cast<uint4*>(plane + offset) = piece;
  }
}

// What later steps will read of a piece.
INLINE uint4 as_cached(uint4 piece) {
  if constexpr (FP8_CACHE) return widen(narrow(piece));
  return piece;
}
