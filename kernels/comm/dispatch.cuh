// What a dispatch carries for one token. Every rank gets its *notice*: a bit for each rank that holds one of its
// experts, and then the scales of FP8 values. Those holders also get its *body*, the router's logits and the values,
// which the sender stores straight into the rows that their experts read. A holder routes the token again from those
// logits, so every back end takes it as it would one of its own. Through NCCL each body follows its notice.
// Constants: WIDTH, FP8, EXPERTS, THREADS, and those of `piece.cuh`.
#pragma once
#include "comm/piece.cuh"
#include "common/formats.cuh"
#include "common/pdl.cuh"
#include "common/warp.cuh"

constexpr int SCALES = FP8 ? WIDTH / SCALE_BLOCK : 0;
constexpr int NOTICE_PLACES = 1 + ceil_div(SCALES, 4);
constexpr int LANE_PLACES = ceil_div(NOTICE_PLACES, 32);
constexpr int LOGIT_PLACES = ceil_div(EXPERTS, 4);
constexpr int BODY_PLACES = LOGIT_PLACES + (FP8 ? WIDTH / 16 : WIDTH / 8);

INLINE int notice_place(const Piece& piece, int owner, int row) {
  return GREETINGS + (owner * piece.longest + row) * (NOTICE_PLACES + (PEERS ? 0 : BODY_PLACES));
}

// The index in a notice of one of this lane's places, or -1.
INLINE int notice_index(int turn) {
  const int index = 32 * turn + lane_id();
  return index < NOTICE_PLACES ? index : -1;
}

struct TokenRows {
  uint4* logits;
  uint4* values;
  u32* scales;
  int value_stride;  // in places
  int scale_stride;

  INLINE uint4* body(i64 row, int index) const {
    return index < LOGIT_PLACES ? logits + row * LOGIT_PLACES + index
                                : values + row * value_stride + (index - LOGIT_PLACES);
  }

  // The scales at an index of the row's notice.
  INLINE uint4 load_scales(int row, int index) const {
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = is_scale(index, i) ? *scale(row, index, i) : 0;
    return {words[0], words[1], words[2], words[3]};
  }

  INLINE void store_scales(int row, int index, uint4 v) const {
    const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (is_scale(index, i)) *scale(row, index, i) = words[i];
    }
  }

 private:
  static INLINE bool is_scale(int index, int word) { return index > 0 && 4 * (index - 1) + word < SCALES; }

  INLINE u32* scale(int row, int index, int word) const {
    return scales + (4 * (index - 1) + word) * scale_stride + row;
  }
};
