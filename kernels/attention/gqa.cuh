// GQA's paged KV cache, and the append of a new token to it. Constants: KV_HEADS, HEAD_DIM, ROTARY_DIM.
// A page holds, for each KV head, a plane of keys (after RoPE) and then a plane of values.
#pragma once
#include "attention/kv_cache.cuh"
#include "attention/rope.cuh"
#include "attention/batch.cuh"

constexpr int HEAD_PIECES = HEAD_DIM / PIECE;
// RoPE pairs each of this many pieces with the one as far after it.
constexpr int PAIRED_PIECES = ROTARY_DIM / 2 / PIECE;

INLINE u8* head_planes(u8* cache, i64 page, int kv_head) {
  return cache + (page * KV_HEADS + kv_head) * 2 * in_cache(plane_bytes(HEAD_DIM));
}

// One piece of a new token's key or value. `2 * HEAD_PIECES` threads cover a head.
struct NewPiece {
  int plane, piece;
  uint4 first, second;
  CosSin<8> cos_sin;

  INLINE explicit NewPiece(int thread) : plane(thread / HEAD_PIECES % 2), piece(thread % HEAD_PIECES) {}

  INLINE bool is_rotary() const { return ROTARY_DIM == HEAD_DIM || piece < 2 * PAIRED_PIECES; }

  INLINE void load(const BatchParams& batch, StridedRows keys, StridedRows values, int row, int kv_head) {
    const bf16* head = (plane == 0 ? keys[row] : values[row]) + kv_head * HEAD_DIM;
    const int in_half = piece % PAIRED_PIECES;
    first = load_piece(head, in_half);
    second = load_piece(head, is_rotary() ? in_half + PAIRED_PIECES : piece);
    cos_sin.load(batch.rotations + i64(row) * (ROTARY_DIM / 2), PIECE * in_half);
  }

  // Applies RoPE if the piece is a key's, and gives it as the cache holds it. The whole warp calls this.
  INLINE CachedPiece as_stored(KvScales scales) {
    if (plane == 0 && is_rotary()) rotate_halves(first, second, cos_sin);
    return to_cached(stored_order(piece < PAIRED_PIECES ? first : second), plane == 0 ? scales.key : scales.value);
  }

  // The piece's byte offset in a bf16 key plane and value plane of `tokens` tokens each.
  INLINE u32 offset(int token, int tokens = PAGE_TOKENS) const {
    return plane * plane_bytes(HEAD_DIM, tokens) + piece_offset<HEAD_DIM>(token, piece);
  }
};
