// What a dispatch carries for one token: a header with a bit for each rank that gets the rest, then its router logits,
// its values, and for FP8 values their scales. The receiver routes it again from those logits, so every back end takes
// it as it would one of its own.
// Constants: WIDTH, FP8, EXPERTS, THREADS, and those of `piece.cuh`.
#pragma once
#include "comm/piece.cuh"
#include "common/formats.cuh"
#include "common/pdl.cuh"

constexpr int SCALES = FP8 ? WIDTH / SCALE_BLOCK : 0;
constexpr int LOGIT_PLACES = ceil_div(EXPERTS, 4);
constexpr int VALUE_PLACES = FP8 ? WIDTH / 16 : WIDTH / 8;
constexpr int BODY_PLACES = LOGIT_PLACES + VALUE_PLACES + ceil_div(SCALES, 4);
constexpr int TOKEN_PLACES = 1 + BODY_PLACES;
constexpr int THREAD_PLACES = ceil_div(BODY_PLACES, THREADS);

INLINE int header_place(const Piece& piece, int owner, int row) {
  return GREETINGS + (owner * piece.longest + row) * TOKEN_PLACES;
}

// The index in a token's body of one of this thread's places, or -1.
INLINE int body_index(int turn) {
  const int index = turn * THREADS + threadIdx.x;
  return index < BODY_PLACES ? index : -1;
}

struct TokenRows {
  uint4* logits;
  uint4* values;
  u32* scales;
  int value_stride;  // in places
  int scale_stride;

  INLINE uint4 load(int row, int index) const {
    if (index < LOGIT_PLACES + VALUE_PLACES) return *whole_place(row, index);
    u32 words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = scale_of(index, i) < SCALES ? *scale(row, index, i) : 0;
    return {words[0], words[1], words[2], words[3]};
  }

  INLINE void store(int row, int index, uint4 v) const {
    if (index < LOGIT_PLACES + VALUE_PLACES) {
      *whole_place(row, index) = v;
      return;
    }
    const u32 words[] = {v.x, v.y, v.z, v.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (scale_of(index, i) < SCALES) *scale(row, index, i) = words[i];
    }
  }

 private:
  INLINE uint4* whole_place(i64 row, int index) const {
    return index < LOGIT_PLACES ? logits + row * LOGIT_PLACES + index
                                : values + row * value_stride + (index - LOGIT_PLACES);
  }

  static INLINE int scale_of(int index, int word) { return 4 * (index - LOGIT_PLACES - VALUE_PLACES) + word; }

  INLINE u32* scale(int row, int index, int word) const { return scales + scale_of(index, word) * scale_stride + row; }
};
