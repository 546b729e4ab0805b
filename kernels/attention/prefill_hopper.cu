// Causal paged prefill attention for GQA and MLA on TMA and WGMMA, warp-specialised as in FlashAttention-3, two pages
// of keys at a time.
// Constants: STAGES, and those of `prefill.cuh`.
//
// One producer warp loads, and two consumer warpgroups multiply, 64 rows each, with Q in registers. A warpgroup issues
// one tile's Q K^T together with the P V of the tile before. The two take turns at that (ping-pong), so that one's
// softmax runs during the other's GEMMs.
#include "attention/prefill.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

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
};

// The producer, with a lane for each of a tile's pages. Where the context ends on the first, the second repeats it and
// is masked.
INLINE void load_jobs(const BatchParams& batch, const PrefillParams& prefill, Tiles tiles) {
  constexpr int PLANE_BYTES = plane_bytes(HEAD_DIM);
  constexpr int ROPE_BYTES = plane_bytes(QUERY_DIM - HEAD_DIM);
  const int lane = lane_id();
  for (int number = blockIdx.x; number >= 0;) {
    const Job job(prefill, number);
    for (int first = 0; first < job.pages(); first += TILE_PAGES) {
      const KvPage page(batch, prefill, job, min(first + lane, job.pages() - 1));
      tiles.keys.wait_until_empty();
      tiles.keys.full().arrive_expect_tx(PLANE_BYTES + ROPE_BYTES);
      tma_load_1d(tiles.key_plane() + lane * PLANE_BYTES, page.keys, PLANE_BYTES, tiles.keys.full());
      if (MLA) tma_load_1d(tiles.rope_plane() + lane * ROPE_BYTES, page.rope_keys, ROPE_BYTES, tiles.keys.full());
      tiles.keys.advance();
      tiles.values.wait_until_empty();
      tiles.values.full().arrive_expect_tx(PLANE_BYTES);
      tma_load_1d(tiles.value_plane() + lane * PLANE_BYTES, page.values, PLANE_BYTES, tiles.values.full());
      tiles.values.advance();
    }
    number = job.next;
  }
}

INLINE void issue_qk(float (&scores)[TILE_KEYS / 2], const u32 (&query)[QUERY_DIM / 16][4], const Tiles& tiles) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < QUERY_DIM / 16; ++k) {
    const u64 keys = k < HEAD_DIM / 16 ? qk_descriptor<HEAD_DIM>(tiles.key_plane(), k)
                                       : qk_descriptor<QK_ROPE_HEAD_DIM>(tiles.rope_plane(), k - HEAD_DIM / 16);
    wgmma_bf16(scores, query[k], keys, k > 0);
  }
  wgmma_commit();
}

INLINE void issue_pv(float (&sums)[HEAD_DIM / 2], const u32 (&probs)[TILE_KEYS / 16][4], const Tiles& tiles) {
  fence_operands(sums);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k) {
    wgmma_bf16<true>(sums, probs[k], v_descriptor<HEAD_DIM>(tiles.value_plane(), k), true);
  }
  wgmma_commit();
}

// Waits until at most `PENDING` WGMMA groups are unfinished, and frees the stage that the finished one read.
template <int PENDING, int COUNT>
INLINE void finish(float (&results)[COUNT], Ring<STAGES>& ring) {
  wgmma_wait<PENDING>();
  fence_operands(results);
  if (lane_id() == 0) ring.empty().arrive();
  ring.advance();
}

// Brings a job's queries into L2 while the job before it runs.
INLINE void prefetch_queries(const PrefillParams& prefill, const Job& job) {
  const QueryRow query_row(job, lane_id() % 2);
  const bf16* query = prefill.queries[query_row.row] + query_row.head * QUERY_DIM;
#pragma unroll
  for (int at = 0; at < QUERY_DIM; at += 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(query + at));
}

INLINE void attend_jobs(const BatchParams& batch, const PrefillParams& prefill, Tiles tiles, int warpgroup) {
  const auto wait_for_turn = [&] { named_barrier_sync<2 * WARPGROUP>(1 + warpgroup); };
  const auto pass_turn = [&] { named_barrier_arrive<2 * WARPGROUP>(2 - warpgroup); };
  if (warpgroup == 1) pass_turn();

  JobQueries raw;
  Job job(prefill, blockIdx.x);
  load_queries(raw, batch, prefill, job);
  for (bool more = true; more;) {
    u32 query[QUERY_DIM / 16][4], probs[TILE_KEYS / 16][4];
    float scores[TILE_KEYS / 2];
    raw.rotate_into(query);
    more = job.next >= 0;

    tiles.keys.wait_until_full();
    wait_for_turn();
    issue_qk(scores, query, tiles);
    pass_turn();
    if (more) prefetch_queries(prefill, Job(prefill, job.next));
    AttentionState attention(prefill, job);
    finish<0>(scores, tiles.keys);
    attention.update(scores, 0, prefill.scale);
    if (CHUNKED_CONTEXT) attention.softmax.rescale(attention.sums);
    pack_probs(probs, scores);
    if (TILE_KEYS < job.tile.keys) tiles.keys.wait_until_full();

    for (int first_key = TILE_KEYS; first_key < job.tile.keys; first_key += TILE_KEYS) {
      tiles.values.wait_until_full();
      wait_for_turn();
      issue_qk(scores, query, tiles);
      issue_pv(attention.sums, probs, tiles);
      pass_turn();
      finish<1>(scores, tiles.keys);
      attention.update(scores, first_key, prefill.scale);
      fence_operands(scores);
      // This wait's branch also keeps the assembler from moving the next wait ahead of the softmax.
      if (first_key + TILE_KEYS < job.tile.keys) tiles.keys.wait_until_full();
      finish<0>(attention.sums, tiles.values);
      attention.softmax.rescale(attention.sums);
      pack_probs(probs, scores);
    }

    const Job next(prefill, max(job.next, 0));
    tiles.values.wait_until_full();
    issue_pv(attention.sums, probs, tiles);
    load_queries(raw, batch, prefill, next);
    finish<0>(attention.sums, tiles.values);
    attention.store(prefill, job);
    job = next;
  }
  if (warpgroup == 0) wait_for_turn();
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    prefill_hopper(BatchParams batch, PrefillParams prefill) {
  extern __shared__ __align__(1024) u8 shared[];
  const Tiles tiles(shared_address(shared));
  pdl_launch_dependents();
  if (threadIdx.x == 0) {
    tiles.keys.init(TILE_PAGES, 8);
    tiles.values.init(TILE_PAGES, 8);
    fence_mbarrier_init();
  }
  __syncthreads();
  pdl_wait();
  const int warpgroup = warp_id() / 4;
  if (warpgroup == 2) {
    warpgroup_reg_dealloc<24>();
    if (threadIdx.x < 2 * WARPGROUP + TILE_PAGES) load_jobs(batch, prefill, tiles);
  } else {
    warpgroup_reg_alloc<240>();
    attend_jobs(batch, prefill, tiles, warpgroup);
  }
}
