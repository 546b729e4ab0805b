// What grouped-query attention's kernels share. Constants: KV_HEADS, HEAD_DIM.
// A page holds, for each KV head, a plane of rotated keys and then one of values.
#pragma once
#include "attention/kv_cache.cuh"
#include "attention/rope.cuh"
#include "attention/batch.cuh"

constexpr int HEAD_PIECES = HEAD_DIM / PIECE;

INLINE u8* head_planes(u8* cache, i64 page, int kv_head) {
  return cache + (page * KV_HEADS + kv_head) * 2 * in_cache(plane_bytes(HEAD_DIM));
}

// One piece of a new token's key or value. `2 * HEAD_PIECES` threads cover a head.
struct NewPiece {
  int plane, piece;
  uint4 first, second;
  Turns<8> sequences;

  INLINE explicit NewPiece(int thread) : plane(thread / HEAD_PIECES % 2), piece(thread % HEAD_PIECES) {}

  INLINE void load(const Step& step, Rows keys, Rows values, int row, int kv_head) {
    const bf16* head = (plane == 0 ? keys[row] : values[row]) + kv_head * HEAD_DIM;
    const int in_half = piece % (HEAD_PIECES / 2);
    first = load_piece(head, in_half);
    second = load_piece(head, in_half + HEAD_PIECES / 2);
    sequences.load(step.rotations + i64(row) * (HEAD_DIM / 2), PIECE * in_half);
  }

  // The whole warp calls this.
  INLINE uint4 as_stored() {
    if (plane == 0) rotate_halves(first, second, sequences);
    return stored_order(piece < HEAD_PIECES / 2 ? first : second);
  }

  // In a pair of planes of `tokens` tokens.
  INLINE u32 offset(int token, int tokens = PAGE_TOKENS) const {
    return plane * plane_bytes(HEAD_DIM, tokens) + piece_offset<HEAD_DIM>(token, piece);
  }
};
