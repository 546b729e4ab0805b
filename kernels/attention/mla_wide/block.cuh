// What the warpgroups of `kernel.cuh` share: a ring of pages, and the barriers that pass each one along.
#pragma once
#include "attention/kv_cache.cuh"
#include "attention/gemms.cuh"
#include "attention/split_kv.cuh"
#include "common/wgmma_f16.cuh"

constexpr int THREADS = 3 * WARPGROUP;
constexpr int STAGES = 3;
constexpr int BLOCK_QUERIES = 64;
constexpr int VALUE_WARPS = 8;
constexpr int WIDTH = KV_LORA_RANK + (HAS_ROPE_KEYS ? QK_ROPE_HEAD_DIM : 0);  // of a query
constexpr int COLUMNS = KV_LORA_RANK / 2;                                     // that a warpgroup sums
constexpr int LOADER = WARPGROUP;
// A summer may be a whole ring ahead of the loader, and reads a page's list a turn before it gathers that page.
constexpr int WORK_SLOTS = GATHERS ? 2 * STAGES + 1 : STAGES;
static_assert(TILE_TOKENS == PAGE_TOKENS && !(GATHERS && (FP8_KV_CACHE || CLUSTER > 1)));

// The warpgroups that sum. The trailing one has the loader, and refills a stage's keys once both have read its P there.
constexpr int TRAILING = 0, LEADING = 1;

// Named barriers: one among the warps that score, and one among those that sum. Each stage has one for each summing
// warpgroup, at which the scorers hand its P over, and one at which the leading warpgroup has done with it.
constexpr int AMONG_SCORERS = 1, AMONG_SUMMERS = 2, HANDED_OVER = 3, SUMMED = HANDED_OVER + 2 * STAGES;

INLINE int handed_over(u32 index, int warpgroup) { return HANDED_OVER + warpgroup * STAGES + index % STAGES; }

// A page in 16 bits: bf16, but for an FP8 cache's latents, which are widened to f16.
struct Stage {
  u8 latents[plane_bytes(KV_LORA_RANK)];
  // The RoPE keys, and once they are scored, P.
  u8 keys[plane_bytes(QK_ROPE_HEAD_DIM)];
};

// What the block does with a page. The loader works it out, since the other roles have no registers for a cursor.
struct PageWork {
  int first_query, first_result;  // counted in heads
  int first_listed;               // with GATHERS, where its tokens start in the lists
  u32 queries : 8;
  u32 rows : 8;       // in the fold
  u32 last_key : 8;   // of the fold's last row, counted from the page's first; at most two pages on
  u32 is_ending : 8;  // whether it is a partial result's last page

  INLINE PageWork(const BatchParams& batch, const TileCursor& tile)
      : first_query(tile.first_row() * HEADS + BLOCK_QUERIES * blockIdx.x),
        first_result(tile.partial(batch, blockIdx.y) * HEADS + BLOCK_QUERIES * blockIdx.x),
        first_listed(GATHERS ? tile.row * batch.table_stride + tile.first_token : 0),
        queries(min(tile.rows * HEADS - BLOCK_QUERIES * int(blockIdx.x), BLOCK_QUERIES)),
        rows(tile.rows),
        last_key(min(tile.last_key(tile.rows - 1), 2 * PAGE_TOKENS)),
        is_ending(tile.ends_partial()) {}

  INLINE int last_key_of(int query) const { return last_key - max(rows - 1 - query / HEADS, 0); }
};

struct Shared {
  Stage stages[STAGES];
  // For WGMMA.
  u8 rope_queries[plane_bytes(QK_ROPE_HEAD_DIM, BLOCK_QUERIES)];
  u32 last_fragments[4][4][32];  // of the queries' last 16 columns, by warp: the scorers have no registers for these

  float corrections[STAGES][BLOCK_QUERIES];  // by which a page rescales the sums before it
  PageWork work[WORK_SLOTS];
  TileBarriers<STAGES> landed, widened, released;
  TileCursor ahead;  // the next page to load

  // For tcgen05: a barrier for each warpgroup's MMAs, and the address of tensor memory.
  TileBarriers<1> multiplied[3];
  u32 tmem;

  INLINE PageWork& work_of(u32 index) { return work[index % WORK_SLOTS]; }
};

// Which of the block's queries is this lane's upper or lower row.
INLINE int own_query(int half) { return threadIdx.x % WARPGROUP / 32 * 16 + 8 * half + lane_id() / 4; }

// Loads this lane's pieces of the first `count` of `queries`. Spare rows repeat the last.
struct QueryPieces {
  const bf16* own[2];

  INLINE QueryPieces(const bf16* queries, int count)
      : own{queries + min(own_query(0), count - 1) * WIDTH, queries + min(own_query(1), count - 1) * WIDTH} {}

  INLINE uint4 operator()(int half, int run) const { return load_piece(own[half], 4 * run + lane_id() % 4); }
};
