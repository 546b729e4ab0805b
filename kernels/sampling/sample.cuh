// The sampling parameters of one row of logits, and the keys by which its tokens compete.
#pragma once
#include "common/types.cuh"

struct SampleParams {
  int slot;      // -1 for padding
  int depth;     // how many of the slot's drafts come before this token
  int mask;      // its place in `Masks`; -1 for none
  int adjusted;  // the slot's adjustments apply
  u32 seed_low, seed_high;
  int held_back_until;  // the position from which HELD_BACK tokens are allowed (`min_tokens`)
  float repetition_penalty, frequency_penalty, presence_penalty;
  float temperature;
  float log_min_p;
  int top_k;  // zero keeps every token
  float top_p;
};

// A step's grammar masks. A place holds one bit a token, and then a word that is zero if the mask did not come.
struct Masks {
  const u32* start;
  i64 stride;

  INLINE const u32* at(int place) const { return start + place * stride; }
  INLINE bool is_missing(int place) const { return place >= 0 && at(place)[stride - 1] == 0; }
};

// One sequence's logit bias for one token, and the marks that its penalties need.
struct Adjustment {
  float bias;
  u32 marks;
};
constexpr u32 HELD_BACK = 1u << 31;
constexpr u32 IN_PROMPT = 1u << 30;
constexpr u32 TIMES_IN_OUTPUT = IN_PROMPT - 1;

// Keys order tokens by value, and then by lower id. Adding zero makes -0 equal to 0.
INLINE u64 token_key(float value, int token) { return u64(ordered_key(value + 0.0f)) << 32 | u32(~token); }
INLINE float key_value(u64 key) { return from_ordered_key(u32(key >> 32)); }
INLINE int key_token(u64 key) { return ~int(key); }
INLINE u64 larger(u64 a, u64 b) { return a > b ? a : b; }

// Beats every other key, and so spoils its row.
constexpr u64 NOT_FINITE = ~0ull;

INLINE bool is_finite(float value) { return fabsf(value) < infinity(); }

// The token of a row's winning key: -1 if a logit was not finite, or nothing was allowed.
INLINE int winning_token(u64 key) { return is_finite(key_value(key)) ? key_token(key) : -1; }
