// What the device remembers of each running sequence, so that a step can be planned before the last one has ended.
#pragma once
#include "common/types.cuh"

constexpr int MAX_DRAFTS = 7;

struct Slot {
  int position;                // of tokens[0]
  int tokens[1 + MAX_DRAFTS];  // the token sampled last, whose KV is not yet written; then its drafts
};
