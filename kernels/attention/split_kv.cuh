// Decode's split-KV scheduler. The rows' contexts are divided into tiles and laid end to end, and each block takes an
// equal *split* of that line, however uneven the rows are. What a split finds for one row is a *partial result*,
// numbered split + row.
//
// With FOLDS, up to `fold_rows` neighbouring rows of one sequence, such as a token and its drafts, make a *fold*, which
// reads their context once. Only its last row has tiles in the line, and partial results are numbered
// split * fold_rows + row. No fold crosses a multiple of `fold_rows`, so a row's neighbours alone tell where it stands.
//
// Every warp works the schedule out for itself from the positions, while earlier kernels still run.
//
// With SPLIT_BY_ROW, for batch invariance, each row is a line of its own, so that its splits follow from its position
// alone, and all of its context is read from the KV cache.
//
// With a WINDOW, the tiles that lie before it are left out of the line.
//
// With a RATIO, for sparse attention, `block_tables` has a list of rows of the KV cache for each row of the batch, and
// that is its context: up to RECENT tokens, then up to TOP_K of the entries that each stand for RATIO tokens.
// Constants: TILE_TOKENS, SPLIT_BY_ROW, FOLDS; WINDOW, RATIO, RECENT and TOP_K, or zero for none.
#pragma once
#include "attention/softmax.cuh"
#include "attention/batch.cuh"
#include "common/pdl.cuh"
#include "common/tma.cuh"

constexpr bool GATHERS = RATIO > 0;
// DeepSeek-V4's KV, which alone has RECENT tokens, is a latent with no RoPE key beside it, in plain rows.
constexpr bool HAS_ROPE_KEYS = RECENT == 0;

struct SplitKvParams {
  bf16* outputs;  // [partial, head, width], already normalised
  float* lse;     // [partial, head]: the log-sum-exp of the scores, base 2
  int splits;     // of each line
  int min_tiles;  // in a split
};

INLINE int fold_rows(const BatchParams& batch) { return FOLDS ? batch.fold_rows : 1; }

// Whether the lists are complete when the kernel starts, so that `mla_decode.cu` can gather ahead of its wait.
INLINE bool gathers_early(const BatchParams& batch) {
  return GATHERS && HAS_ROPE_KEYS && TILE_TOKENS == 32 && !SPLIT_BY_ROW && batch.decodes <= EARLY_GATHER_ROWS;
}

// The last token of a row's context.
INLINE int last_token(const BatchParams& batch, int row) {
  const int tokens = batch.positions[row] + 1;
  return (GATHERS ? min(tokens, RECENT) + min(tokens / greater(RATIO, 1), TOP_K) : tokens) - 1;
}

// Whether a row is in the fold of the row before it.
INLINE bool continues_fold(const BatchParams& batch, int row) {
  if (row % fold_rows(batch) == 0 || row >= batch.decodes) return false;
  const int before = batch.positions[row - 1];
  return before >= 0 & batch.positions[row] == before + 1 & batch.slots[row] == batch.slots[row - 1];
}

// The first of a row's tiles. It is the same for a whole fold: that of the earliest row that the fold could have.
INLINE int first_tile(const BatchParams& batch, int row) {
  return WINDOW ? max(batch.positions[row] - row % fold_rows(batch) + 1 - WINDOW, 0) / TILE_TOKENS : 0;
}

INLINE int context_tiles(const BatchParams& batch, int row) {
  return row < batch.decodes ? (last_token(batch, row) + TILE_TOKENS) / TILE_TOKENS - first_tile(batch, row) : 0;
}

// A row's tiles in the line.
INLINE int tiles_of(const BatchParams& batch, int row) {
  const int tiles = context_tiles(batch, row);
  return continues_fold(batch, row + 1) ? 0 : tiles;
}

INLINE int tiles_before(const BatchParams& batch, int end_row, int first_row = 0) {
  int tiles = 0;
#pragma unroll 4
  for (int row = first_row + lane_id(); row < end_row; row += 32) tiles += tiles_of(batch, row);
  return __reduce_add_sync(ALL_LANES, tiles);
}

INLINE int split_tiles(const SplitKvParams& split_kv, int all_tiles) {
  return max(ceil_div(all_tiles, split_kv.splits), split_kv.min_tiles);
}

// Walks through a split's tiles. The whole warp moves together.
struct TileCursor {
  int tiles_left;
  int row, position;  // the fold's last
  int rows = 1;       // in the fold
  int first_token;
  int cached;       // the row's tokens from earlier steps; the others are this step's rows up to its own
  int table, page;  // the row's first entry in the block tables; the tile's page, or this lane's selected token

  INLINE TileCursor(const BatchParams& batch, const SplitKvParams& split_kv, int split) {
    if (GATHERS && !gathers_early(batch)) pdl_wait();
    if constexpr (SPLIT_BY_ROW) {
      start_in_row(batch, split_kv, split);
    } else {
      start_in_line(batch, split_kv, split);
    }
  }

  INLINE int first_row() const { return row + 1 - rows; }

  // The number of the partial result for the fold's first row. The other rows' follow it.
  INLINE int partial(const BatchParams& batch, int split) const { return split * fold_rows(batch) + first_row(); }

  // The last key that the fold's `index`th row sees, counted from the tile's first. Spare rows repeat the last.
  INLINE int last_key(int index) const { return position - first_token - max(rows - 1 - index, 0); }

  INLINE int partial_tiles() const { return min(tiles_left, (position - first_token) / TILE_TOKENS + 1); }
  INLINE bool ends_partial() const { return tiles_left == 1 || first_token + TILE_TOKENS > position; }

  // The tile's tokens from `first_new` to before `end_new` are this step's.
  INLINE int first_new() const { return max(cached - first_token, 0); }
  INLINE int end_new() const { return min(position + 1 - first_token, TILE_TOKENS); }

  INLINE void advance(const BatchParams& batch) {
    first_token += TILE_TOKENS;
    if (--tiles_left <= 0) return;
    if (first_token > position) {
      do ++row;
      while (batch.positions[row] < 0 || continues_fold(batch, row + 1));
      enter_row(batch);
    }
    find_page(batch);
  }

 private:
  INLINE void start_in_row(const BatchParams& batch, const SplitKvParams& split_kv, int split) {
    row = split / split_kv.splits;
    const int tiles = tiles_of(batch, row);
    const int size = split_tiles(split_kv, tiles);
    const int skipped = split % split_kv.splits * size;
    tiles_left = min(size, tiles - skipped);
    if (tiles_left <= 0) return;
    position = last_token(batch, row), cached = position + (GATHERS ? TILE_TOKENS : 1);
    table = batch.slots[row] * batch.table_stride;
    first_token = (first_tile(batch, row) + skipped) * TILE_TOKENS;
    find_page(batch);
    pdl_wait();
  }

  INLINE void start_in_line(const BatchParams& batch, const SplitKvParams& split_kv, int split) {
    // The slots arrive with the positions, which spares a trip to memory.
    if (lane_id() < batch.decodes) asm volatile("prefetch.global.L1 [%0];" ::"l"(batch.slots + lane_id()));
    const int all_tiles = tiles_before(batch, batch.decodes);
    const int size = split_tiles(split_kv, all_tiles);
    int skipped = split * size;
    tiles_left = min(size, all_tiles - skipped);
    if (tiles_left <= 0) return;
    for (row = 0;; row += 32) {
      const int own = tiles_of(batch, row + lane_id());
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
    enter_row(batch);
    first_token += skipped * TILE_TOKENS;
    find_page(batch);
  }

  INLINE void find_page(const BatchParams& batch) {
    // A larger tile has more tokens than a warp has lanes, so its kernel reads the list itself.
    if constexpr (GATHERS && TILE_TOKENS > 32) {
      return;
    } else if constexpr (GATHERS) {
      const int token = first_token + lane_id();
      page = token <= position ? batch.block_tables[i64(row) * batch.table_stride + token] : -1;
    } else {
      page = batch.block_tables[table + first_token / PAGE_TOKENS];
    }
  }

  INLINE void enter_row(const BatchParams& batch) {
    const int slot = batch.slots[row];
    first_token = first_tile(batch, row) * TILE_TOKENS;
    cached = position = last_token(batch, row);
    table = slot * batch.table_stride;
    for (rows = 1; continues_fold(batch, first_row());) ++rows;
    if constexpr (GATHERS) {
      // A list is in the order of positions, so any of this step's tokens are among its last.
      cached = gathers_early(batch) ? position - row : position + TILE_TOKENS;
      return;
    }
    for (int earlier = row - 1; earlier >= 0 && cached > 0; --earlier, --cached) {
      if (batch.slots[earlier] != slot || batch.positions[earlier] != cached - 1) break;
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
    cp_async(to + own + at, from + own + at, token < real);
  }
}

// An mbarrier for each stage of a ring of tiles: most often, to tell that TMA has filled it.
template <int STAGES>
struct TileBarriers {
  u64 barriers[STAGES];

  INLINE Mbarrier of(u32 tile) const { return {shared_address(&barriers[tile % STAGES])}; }
  INLINE void wait(u32 tile) const { of(tile).wait(tile / STAGES % 2); }

  INLINE void init(int arrivals = 1) const {
    for (int stage = 0; stage < STAGES; ++stage) of(stage).init(arrivals);
    fence_mbarrier_init();
  }
};
