// The loads of the warp-specialised prefill kernels: keys and values by TMA, two pages at a time.
// Constants: STAGES, and those of `prefill.cuh`.
#pragma once
#include "attention/prefill.cuh"
#include "common/tma.cuh"

constexpr int TILE_PAGES = 2;
constexpr int TILE_KEYS = TILE_PAGES * PAGE_TOKENS;
constexpr int KEY_BYTES = plane_bytes(QUERY_DIM, TILE_KEYS);
constexpr int VALUE_BYTES = plane_bytes(HEAD_DIM, TILE_KEYS);

struct Tiles {
  u32 start;
  Ring<STAGES> keys, values;

  INLINE explicit Tiles(u32 start)
      : start(start), keys{start + STAGES * (KEY_BYTES + VALUE_BYTES)}, values{keys.barriers + Ring<STAGES>::BYTES} {}

  INLINE u32 key_plane() const { return start + keys.stage * KEY_BYTES; }
  INLINE u32 rope_plane() const { return key_plane() + plane_bytes(HEAD_DIM, TILE_KEYS); }
  INLINE u32 value_plane() const { return start + STAGES * KEY_BYTES + values.stage * VALUE_BYTES; }

  // The keys of the `step`th MMA along k. MLA's RoPE keys come last.
  INLINE u64 key_descriptor(int step) const {
    return step < HEAD_DIM / 16 ? qk_descriptor<HEAD_DIM>(key_plane(), step)
                                : qk_descriptor<QK_ROPE_HEAD_DIM>(rope_plane(), step - HEAD_DIM / 16);
  }
};

// The producer, with a lane for each of a tile's pages. Where the context ends on the first, the second repeats it and
// is masked. In a cluster each block loads one of the pages, for both.
INLINE void load_jobs(const BatchParams& batch, const PrefillParams& prefill, Tiles tiles) {
  constexpr int PLANE_BYTES = plane_bytes(HEAD_DIM);
  constexpr int ROPE_BYTES = plane_bytes(QUERY_DIM - HEAD_DIM);
  const int lane = lane_id();
  const auto load = [&](u32 plane, const u8* from, int bytes, Mbarrier full) {
    if (prefill.cluster == 1) return tma_load_1d(plane + lane * bytes, from, bytes, full);
    if (lane == blockIdx.x % 2) tma_load_1d_multicast<2>(plane + lane * bytes, from, bytes, full);
  };
  for (int number = prefill.first_jobs[blockIdx.x]; number >= 0;) {
    const Job job(prefill, number);
    for (int first = 0; first < job.pages(); first += TILE_PAGES) {
      const KvPage page(batch, prefill, job, min(first + lane, job.pages() - 1));
      tiles.keys.wait_until_empty();
      tiles.keys.full().arrive_expect_tx(PLANE_BYTES + ROPE_BYTES);
      load(tiles.key_plane(), page.keys, PLANE_BYTES, tiles.keys.full());
      if (MLA) load(tiles.rope_plane(), page.rope_keys, ROPE_BYTES, tiles.keys.full());
      tiles.keys.advance();
      tiles.values.wait_until_empty();
      tiles.values.full().arrive_expect_tx(PLANE_BYTES);
      load(tiles.value_plane(), page.values, PLANE_BYTES, tiles.values.full());
      tiles.values.advance();
    }
    number = job.next;
  }
  if (prefill.cluster > 1) tiles.keys.wait_for_last_releases(), tiles.values.wait_for_last_releases();
}

// Brings a job's queries into L2 while the job before it runs.
INLINE void prefetch_queries(const PrefillParams& prefill, const Job& job) {
  const QueryRow query_row(job, lane_id() % 2);
  const bf16* query = prefill.queries[query_row.row] + query_row.head * QUERY_DIM;
#pragma unroll
  for (int at = 0; at < QUERY_DIM; at += 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(query + at));
}
