// How decode rows' contexts are dealt out. They are cut into tiles and laid end to end, and each block takes an equal
// *share* of that line, however uneven the rows are. What a share finds for one row is a *part*, numbered share + row.
//
// Every warp works this out for itself from the positions, while earlier kernels still run.
//
// With BY_ROW each row is a line of its own, so that its parts follow from its position alone, and all of its context
// is read from the cache. Constants: TILE_TOKENS, BY_ROW.
#pragma once
#include "attention/softmax.cuh"
#include "attention/batch.cuh"
#include "common/pdl.cuh"
#include "common/tma.cuh"

struct Parts {
  bf16* values;       // [part, head, width], already divided by their total
  float* log_totals;  // [part, head], base 2
  int shares;         // of a line
  int least_tiles;    // in a share
};

INLINE int tiles_of(const Step& step, int row) {
  return row < step.decodes ? (step.positions[row] + TILE_TOKENS) / TILE_TOKENS : 0;
}

INLINE int tiles_before(const Step& step, int end_row) {
  int tiles = 0;
#pragma unroll 4
  for (int row = lane_id(); row < end_row; row += 32) tiles += tiles_of(step, row);
  return __reduce_add_sync(ALL_LANES, tiles);
}

INLINE int share_tiles(const Parts& parts, int all_tiles) {
  return max(ceil_div(all_tiles, parts.shares), parts.least_tiles);
}

// Walks through a share's tiles. The whole warp moves together.
struct Cursor {
  int tiles_left;
  int row, first_token;
  int position;
  int cached;       // the row's tokens from earlier steps; the others are this step's rows up to its own
  int table, page;  // the row's first entry in the page tables, and the tile's page

  INLINE Cursor(const Step& step, const Parts& parts, int share) {
    if constexpr (BY_ROW) {
      start_in_row(step, parts, share);
    } else {
      start_in_line(step, parts, share);
    }
  }

  INLINE int part_tiles() const { return min(tiles_left, (position - first_token) / TILE_TOKENS + 1); }
  INLINE bool ends_part() const { return tiles_left == 1 || first_token + TILE_TOKENS > position; }

  // The tile's tokens from `first_new` to before `end_new` are this step's.
  INLINE int first_new() const { return max(cached - first_token, 0); }
  INLINE int end_new() const { return min(position + 1 - first_token, TILE_TOKENS); }

  INLINE void advance(const Step& step) {
    first_token += TILE_TOKENS;
    if (--tiles_left <= 0) return;
    if (first_token > position) {
      do ++row;
      while (step.positions[row] < 0);
      enter_row(step);
    }
    find_page(step);
  }

 private:
  INLINE void start_in_row(const Step& step, const Parts& parts, int share) {
    row = share / parts.shares;
    const int tiles = tiles_of(step, row), size = share_tiles(parts, tiles), skipped = share % parts.shares * size;
    tiles_left = min(size, tiles - skipped);
    if (tiles_left <= 0) return;
    position = step.positions[row], cached = position + 1;
    table = step.slots[row] * step.table_stride;
    first_token = skipped * TILE_TOKENS;
    find_page(step);
    pdl_wait();
  }

  INLINE void start_in_line(const Step& step, const Parts& parts, int share) {
    // The slots arrive with the positions, which spares a trip to memory.
    if (lane_id() < step.decodes) asm volatile("prefetch.global.L1 [%0];" ::"l"(step.slots + lane_id()));
    const int all_tiles = tiles_before(step, step.decodes), size = share_tiles(parts, all_tiles);
    int skipped = share * size;
    tiles_left = min(size, all_tiles - skipped);
    if (tiles_left <= 0) return;
    for (row = 0;; row += 32) {
      const int own = tiles_of(step, row + lane_id());
      int through = own;
#pragma unroll
      for (int offset = 1; offset < 32; offset *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, through, offset);
        if (lane_id() >= offset) through += earlier;
      }
      const int rows_passed = __popc(__ballot_sync(ALL_LANES, through <= skipped));
      skipped -= __reduce_add_sync(ALL_LANES, lane_id() < rows_passed ? own : 0);
      if (rows_passed < 32) {
        row += rows_passed;
        break;
      }
    }
    enter_row(step);
    first_token = skipped * TILE_TOKENS;
    find_page(step);
  }

  INLINE void find_page(const Step& step) { page = step.block_tables[table + first_token / PAGE_TOKENS]; }

  INLINE void enter_row(const Step& step) {
    const int slot = step.slots[row];
    first_token = 0;
    cached = position = step.positions[row];
    table = slot * step.table_stride;
    for (int earlier = row - 1; earlier >= 0 && cached > 0; --earlier, --cached) {
      if (step.slots[earlier] != slot || step.positions[earlier] != cached - 1) break;
    }
  }
};

// A warp copies COLUMNS columns of eight tokens. Tokens from `real` on become zeros.
template <int COLUMNS, bool FP8 = false>
INLINE void copy_eight(u32 to, const u8* from, int real) {
  const int own = 16 * lane_id();
#pragma unroll
  for (int at = 0; at < plane_bytes(COLUMNS, 8) / (FP8 ? 2 : 1); at += 512) {
    const int token = FP8 ? lane_id() / 4 : at % ATOM_BYTES / 128 + lane_id() / 8;
    copy_async(to + own + at, from + own + at, token < real);
  }
}

// On Hopper the copy engine loads a share's tiles, and these tell when each has landed.
template <int STAGES>
struct Landings {
  u64 barriers[STAGES];

  INLINE Barrier of(u32 tile) const { return {shared_address(&barriers[tile % STAGES])}; }
  INLINE void wait(u32 tile) const { of(tile).wait(tile / STAGES % 2); }

  INLINE void init() const {
    for (int stage = 0; stage < STAGES; ++stage) of(stage).init(1);
    publish_barriers();
  }
};

// Writes a warp's sums, which are some columns from `first_column` on, for `heads` heads from `first_head` on.
template <int HEADS, int WIDTH, int HALVES, int COUNT>
INLINE void store_part(const Parts& parts, int part, int first_head, int heads, int first_column,
                       const Softmax<HALVES>& softmax, const float (&sums)[COUNT]) {
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
    const float total = warp_sum<4>(softmax.total[half]);
    const int head = 8 * half + lane_id() / 4;
    if (head >= heads) continue;
    const i64 at = i64(part) * HEADS + first_head + head;
    store_sums(parts.values + at * WIDTH + first_column, sums, half, __fdividef(1.0f, total));
    if (first_column == 0 && lane_id() % 4 == 0) parts.log_totals[at] = softmax.peak[half] + __log2f(total);
  }
}
