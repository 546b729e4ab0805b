// How tensor-parallel ranks divide some rows among them, and the piece of each share that one launch takes.
#pragma once
#include "comm/inbox.cuh"

struct Shares {
  int starts[MAX_RANKS + 1];  // each rank's first row, and then the total
  int first, count;           // counted within a share

  // A row of a rank's piece, or -1 past the end of its share. Those are sent too, so that each rank hears from all.
  INLINE int row(int rank, int index) const {
    const int row = starts[rank] + first + index;
    return row < starts[rank + 1] ? row : -1;
  }
};
