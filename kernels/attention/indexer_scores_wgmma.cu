// The indexer's scores on TMA and WGMMA. `stride` is a whole number of tiles.
// Constants: those of `indexer_scores.cuh`; WARPGROUPS, of GROUP_ROWS rows each; PADDED_HEADS; STAGES; INT8, where
// the rows are one sequence's and `cache` and `key_scales` come from `indexer_quantise.cu`.
//
// A tile of keys is an MMA's rows, and the heads of a warpgroup's rows are its columns. So a thread sums a quarter of a
// score's heads in its own registers, at two instructions a head, and in one order whatever GROUP_ROWS is. One warp
// loads the keys, and two warpgroups take turns on the tensor cores, so that one sums during the other's MMAs.
#include "attention/gemms.cuh"
#include "attention/indexer_int8.cuh"
#include "attention/indexer_jobs.cuh"
#include "common/tma.cuh"
#include "common/wgmma_s8.cuh"

constexpr int THREADS = (WARPGROUPS + 1) * WARPGROUP;
constexpr int BLOCK_ROWS = WARPGROUPS * GROUP_ROWS;
constexpr int COLUMNS = GROUP_ROWS * PADDED_HEADS;
constexpr int TILE_PAGES = TILE_KEYS / PAGE_KEYS;
constexpr int PAGE_BYTES = plane_bytes(INDEX_HEAD_DIM, PAGE_KEYS);
constexpr int HEAD_BYTES = INDEX_HEAD_DIM * (INT8 ? 1 : 2);
constexpr int TILE_BYTES = TILE_KEYS * HEAD_BYTES;
constexpr int QUERY_BYTES = COLUMNS * HEAD_BYTES;
constexpr int PREFETCHED_TILES = 8;
constexpr bool TAKES_TURNS = WARPGROUPS == 2;
static_assert(PAGE_KEYS % 8 == 0 && WARPGROUPS <= 2);

// An integer dot product is not converted, which would take four times as long. Its bits are those of a subnormal
// float, the product times 2^-149, or if it is negative of a NaN, which ReLU's `fmaxf` drops. These two factors undo
// that.
constexpr float QUERY_GAIN = 0x1p100f, KEY_GAIN = 0x1p49f;

extern __shared__ __align__(1024) u8 shared[];  // the stages, and then each warpgroup's queries
__shared__ float2 query_scales[WARPGROUPS][COLUMNS / 2];

INLINE u32 stage_address(const Ring<STAGES>& ring) { return shared_address(shared) + ring.stage * TILE_BYTES; }

// Each lane looks up a page, and loads it when its tile's turn comes. The last page also fills the rest of its tile.
INLINE void load_keys(const BatchParams& batch, const u8* cache, const PagedPlane& keys_at, const Job& job,
                      Ring<STAGES>& ring, bool& has_waited) {
  const int slot = batch.slots[job.last_row];
  const int last_page = (context_of(batch, job.last_row) - 1) / PAGE_KEYS;
  const int own_tile = lane_id() / TILE_PAGES;
#pragma unroll 1
  for (int first = job.first_tile; first < job.end_tile; first += 32 / TILE_PAGES) {
    const int tiles = min(job.end_tile - first, 32 / TILE_PAGES);
    const int page = min(first * TILE_PAGES + lane_id(), last_page);
    const u8* from = cache + i64(keys_at.start(slot, page * PAGE_TOKENS)) * KIB;
    if (!has_waited) {
      // This step's keys may not be stored yet, which does no harm in L2.
      if (own_tile < min(tiles, PREFETCHED_TILES)) prefetch_l2(from, PAGE_BYTES);
      pdl_wait();
      has_waited = true;
    }
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, ring.advance()) {
      ring.wait_until_empty();
      __syncwarp();
      if (tile == own_tile) {
        ring.full().arrive_expect_tx(PAGE_BYTES);
        tma_load_1d(stage_address(ring) + lane_id() % TILE_PAGES * PAGE_BYTES, from, PAGE_BYTES, ring.full());
      }
    }
  }
}

INLINE void load_int8_keys(const u8* tiles, const Job& job, Ring<STAGES>& ring) {
  pdl_wait();
#pragma unroll 1
  for (int tile = job.first_tile; tile < job.end_tile; ++tile, ring.advance()) {
    ring.wait_until_empty();
    __syncwarp();
    if (lane_id() > 0) continue;
    ring.full().arrive_expect_tx(TILE_BYTES);
    tma_load_1d(stage_address(ring), tiles + i64(tile) * TILE_BYTES, TILE_BYTES, ring.full());
  }
}

// One warpgroup's rows of a job. Columns that are padding repeat the last real row or head.
struct GroupRows {
  int first_row, last_row;
  float weights[COLUMNS / 4];  // of the columns whose dot products this lane gets

  INLINE void load_queries(const BatchParams& batch, const StridedRows& queries, u8* plane, float* scales) const {
    constexpr int QUADS = WARPGROUP / 4, PASSES = ceil_div(COLUMNS, QUADS);
    const auto column_of = [](int pass) { return pass * QUADS + int(threadIdx.x % WARPGROUP / 4); };
    const auto row_of = [&](int pass) { return min(first_row + column_of(pass) / PADDED_HEADS, last_row); };
    HeadQuery heads[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
      heads[pass].load(queries[row_of(pass)] + min(column_of(pass) % PADDED_HEADS, HEADS - 1) * INDEX_HEAD_DIM);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      heads[pass].prepare(batch, row_of(pass));
      if constexpr (INT8) {
        const float scale = store_int8(plane, column_of(pass), heads[pass].pieces);
        if (lane_id() % 4 == 0) scales[column_of(pass)] = QUERY_GAIN * scale;
        continue;
      }
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const u32 offset = piece_offset<INDEX_HEAD_DIM>(column_of(pass), 4 * run + lane_id() % 4);
        if (column_of(pass) < COLUMNS) *reinterpret_cast<uint4*>(plane + offset) = heads[pass].pieces[run];
      }
    }
  }

  INLINE void load_weights(const StridedRows& head_weights) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 8; ++i) {
      const bf16* of_row = head_weights[min(first_row + 8 * i / PADDED_HEADS, last_row)];
      const int head = 8 * i % PADDED_HEADS;
      const float2 pair = unpack(head < HEADS ? reinterpret_cast<const bf16x2*>(of_row + head)[lane_id() % 4] : 0);
      weights[2 * i] = pair.x, weights[2 * i + 1] = pair.y;
    }
  }

  INLINE void scale_weights(const float2* scales) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 8; ++i) {
      const float2 pair = scales[4 * i + lane_id() % 4];
      weights[2 * i] *= pair.x, weights[2 * i + 1] *= pair.y;
    }
  }

  // The score of the quad's upper key in its even lanes, and of its lower key in the odd ones.
  INLINE float score(const float (&dots)[COLUMNS / 2], int row) const {
    float upper = 0.0f, lower = 0.0f;
#pragma unroll
    for (int eight = 0; eight < HEADS / 8; ++eight) {
      const int i = row * PADDED_HEADS / 8 + eight;
      const float *two = weights + 2 * i, *four = dots + 4 * i;
      upper = fmaf(two[1], fmaxf(four[1], 0.0f), fmaf(two[0], fmaxf(four[0], 0.0f), upper));
      lower = fmaf(two[1], fmaxf(four[3], 0.0f), fmaf(two[0], fmaxf(four[2], 0.0f), lower));
    }
    const bool is_odd = lane_id() % 2;
    const float half = (is_odd ? lower : upper) + __shfl_xor_sync(ALL_LANES, is_odd ? upper : lower, 1);
    return half + __shfl_xor_sync(ALL_LANES, half, 2);
  }
};

template <int COUNT>
INLINE void multiply_step(float (&dots)[COUNT], u64 keys, u64 queries, bool add) {
  wgmma_bf16(dots, keys, queries, add);
}

template <int COUNT>
INLINE void multiply_step(int (&dots)[COUNT], u64 keys, u64 queries, bool add) {
  wgmma_s8(dots, keys, queries, add);
}

struct Consumer {
  Ring<STAGES> ring;
  int warpgroup;

  INLINE void wait_for_turn() const {
    if (TAKES_TURNS) named_barrier_sync<2 * WARPGROUP>(1 + warpgroup);
  }

  INLINE void pass_turn() const {
    if (TAKES_TURNS) named_barrier_arrive<2 * WARPGROUP>(2 - warpgroup);
  }

  INLINE void sync() const { named_barrier_sync<WARPGROUP>(3 + warpgroup); }

  INLINE void release() {
    if (lane_id() == 0) ring.empty().arrive();
    ring.advance();
  }

  INLINE void multiply(auto& dots, u32 queries) {
    ring.wait_until_full();
    wait_for_turn();
    const u64 a = qk_descriptor<HEAD_BYTES / 2>(stage_address(ring), 0), b = qk_descriptor<HEAD_BYTES / 2>(queries, 0);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < HEAD_BYTES / 32; ++k) {
      const u32 offset = k / 4 * ATOM_BYTES + k % 4 * 32;
      multiply_step(dots, advance_descriptor(a, offset), advance_descriptor(b, offset), k > 0);
    }
    wgmma_commit();
    pass_turn();
    wgmma_wait<0>();
    fence_operands(dots);
    release();
  }

  INLINE void skip(const Job& job) {
#pragma unroll 1
    for (int tile = job.first_tile; tile < job.end_tile; ++tile) {
      ring.wait_until_full();
      wait_for_turn();
      pass_turn();
      release();
    }
  }

  INLINE void run(const BatchParams& batch, const StridedRows& queries, const StridedRows& head_weights,
                  const float* key_scales, u32* scores, int stride, const Job& job) {
    GroupRows rows{job.first_row + warpgroup * GROUP_ROWS, job.last_row};
    u8* plane = shared + STAGES * TILE_BYTES + warpgroup * QUERY_BYTES;
    pdl_wait();
    if (rows.first_row > job.last_row) return skip(job);
    sync();  // the other warps' MMAs may still read the last job's queries
    rows.load_weights(head_weights);
    rows.load_queries(batch, queries, plane, &query_scales[warpgroup]->x);
    fence_proxy_async();
    sync();
    if constexpr (INT8) rows.scale_weights(query_scales[warpgroup]);
    fence_operands(rows.weights);  // or the compiler unpacks them again for each tile

    const int own_key = threadIdx.x % WARPGROUP / 32 * 16 + lane_id() / 4 + lane_id() % 2 * 8;
    const int stored_rows = lane_id() % 4 < 2 ? job.last_row + 1 - rows.first_row : 0;
    u32* to = scores + i64(rows.first_row) * stride + job.first_tile * TILE_KEYS + own_key;
#pragma unroll 1
    for (int tile = job.first_tile; tile < job.end_tile; ++tile, to += TILE_KEYS) {
      float dots[COLUMNS / 2], key_scale = 1.0f;
      if constexpr (INT8) {
        int whole[COLUMNS / 2];
        key_scale = load_constant(key_scales + tile * TILE_KEYS + own_key);
        multiply(whole, shared_address(plane));
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; ++i) dots[i] = __int_as_float(whole[i]);
      } else {
        multiply(dots, shared_address(plane));
      }
      u32 own[GROUP_ROWS];
#pragma unroll
      for (int row = 0; row < GROUP_ROWS; ++row)
        own[row] = stored_score(rows.score(dots, row) * (INT8 ? KEY_GAIN * key_scale : 1.0f));
#pragma unroll
      for (int row = 0; row < GROUP_ROWS; ++row) {
        if (row < stored_rows) to[row * stride] = own[row];
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    indexer_scores_wgmma(BatchParams batch, StridedRows queries, StridedRows head_weights, const u8* cache,
                         PagedPlane keys_at, u32* scores, int stride, const float* key_scales) {
  __shared__ u64 barriers[Ring<STAGES>::BYTES / 8];
  pdl_launch_dependents();
  Ring<STAGES> ring{shared_address(barriers)};
  if (threadIdx.x == 0) ring.init(INT8 ? 1 : TILE_PAGES, 4 * WARPGROUPS), fence_mbarrier_init();
  const auto split = Split<BLOCK_ROWS>::of_block<THREADS>(batch);
  if (split.tiles == 0) {
    if (blockIdx.x == 0) pdl_wait();
    return;
  }

  const int warp = warp_id();
  if (warp >= 4 * WARPGROUPS) {
    if (TAKES_TURNS) warpgroup_reg_dealloc<40>();
    if (warp > 4 * WARPGROUPS) return;
    bool has_waited = false;
    split.for_each_job(batch, [&](const Job& job) {
      INT8 ? load_int8_keys(cache, job, ring) : load_keys(batch, cache, keys_at, job, ring, has_waited);
    });
  } else {
    if (TAKES_TURNS) warpgroup_reg_alloc<232>();
    Consumer consumer{ring, warp / 4};
    if (consumer.warpgroup == 1) consumer.pass_turn();
    split.for_each_job(
        batch, [&](const Job& job) { consumer.run(batch, queries, head_weights, key_scales, scores, stride, job); });
    if (consumer.warpgroup == 0) consumer.wait_for_turn();
  }
}
