// The rows that data-parallel ranks exchange in one dispatch and combine. They are *gathered* rank after rank.
// Constants: RANKS; PEERS, if they travel through the inboxes and not through NCCL.
//
// Dispatch has one inbox and combine another. Each hears from every rank, even one with no rows, so neither inbox is
// written again before its owner has emptied it.
#pragma once
#include "comm/inbox.cuh"

constexpr int MAX_DP_RANKS = 32;
// An inbox starts with a place for each rank's greeting.
constexpr int GREETINGS = PEERS ? RANKS : 0;

struct Piece {
  int starts[MAX_DP_RANKS + 1];  // each rank's first gathered row, and then their total
  int longest;                   // the most rows of any rank
  int rank;
  int first_own;  // where this rank's rows start in its own batch

  INLINE int total() const { return starts[RANKS]; }
  INLINE int own_rows() const { return starts[rank + 1] - starts[rank]; }

  INLINE int owner_of(int gathered_row) const {
    int owner = 0;
#pragma unroll
    for (int later = 1; later < RANKS; ++later) owner += gathered_row >= starts[later];
    return owner;
  }
};

INLINE void greet_peers(const PeerBuffers& peers) {
  if (PEERS && blockIdx.x == 0 && threadIdx.x < RANKS) peers.send(threadIdx.x, peers.rank, {0, 0, 0, 0});
}

INLINE void await_greetings(const PeerBuffers& peers) {
  if (PEERS && blockIdx.x == 0 && threadIdx.x < RANKS) {
    uint4 greeting[1];
    peers.receive(greeting, [](int) { return int(threadIdx.x); });
  }
}
