// Causal attention of the chunks' rows on WGMMA, two pages of keys at a time. See `prefill.cuh`. Also: STAGES.
//
// One warp loads, and two warpgroups multiply, 64 rows each, with their queries in registers. A warpgroup starts the
// scores of one tile together with the values of the tile before, and the two take turns at that, so that one's softmax
// runs during the other's products.
#include "attention/prefill.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

constexpr int TILE_PAGES = 2, TILE_KEYS = TILE_PAGES * PAGE_TOKENS;
constexpr int KEY_BYTES = plane_bytes(QUERY_DIM, TILE_KEYS), VALUE_BYTES = plane_bytes(HEAD_DIM, TILE_KEYS);

struct Tiles {
  u32 start;
  Ring<STAGES> keys, values;

  INLINE explicit Tiles(u32 start)
      : start(start), keys{start + STAGES * (KEY_BYTES + VALUE_BYTES)}, values{keys.barriers + Ring<STAGES>::BYTES} {}

  INLINE u32 key_plane() const { return start + keys.stage * KEY_BYTES; }
  INLINE u32 rotary_plane() const { return key_plane() + plane_bytes(HEAD_DIM, TILE_KEYS); }
  INLINE u32 value_plane() const { return start + STAGES * KEY_BYTES + values.stage * VALUE_BYTES; }
};

// A lane for each of a tile's pages. Where the context ends on the first, the second repeats it and is masked.
INLINE void load_jobs(const Step& step, const Prefill& prefill, Tiles tiles) {
  constexpr int PLANE_BYTES = plane_bytes(HEAD_DIM), ROTARY_BYTES = plane_bytes(QUERY_DIM - HEAD_DIM);
  const int lane = lane_id();
  for (int number = blockIdx.x; number >= 0;) {
    const Job job(prefill, number);
    for (int first = 0; first < job.pages(); first += TILE_PAGES) {
      const Page page(step, prefill, job, min(first + lane, job.pages() - 1));
      tiles.keys.wait_until_empty();
      tiles.keys.full().arrive_expecting(PLANE_BYTES + ROTARY_BYTES);
      load_bytes(tiles.key_plane() + lane * PLANE_BYTES, page.keys, PLANE_BYTES, tiles.keys.full());
      if (EXPANDED)
        load_bytes(tiles.rotary_plane() + lane * ROTARY_BYTES, page.rotary_keys, ROTARY_BYTES, tiles.keys.full());
      tiles.keys.advance();
      tiles.values.wait_until_empty();
      tiles.values.full().arrive_expecting(PLANE_BYTES);
      load_bytes(tiles.value_plane() + lane * PLANE_BYTES, page.values, PLANE_BYTES, tiles.values.full());
      tiles.values.advance();
    }
    number = job.next;
  }
}

INLINE void start_scores(float (&scores)[TILE_KEYS / 2], const u32 (&query)[QUERY_DIM / 16][4], const Tiles& tiles) {
  begin_products();
#pragma unroll
  for (int k = 0; k < QUERY_DIM / 16; ++k) {
    const u64 keys = k < HEAD_DIM / 16 ? across_width<HEAD_DIM>(tiles.key_plane(), k)
                                       : across_width<ROTARY>(tiles.rotary_plane(), k - HEAD_DIM / 16);
    wgmma_bf16(scores, query[k], keys, k > 0);
  }
  commit_products();
}

INLINE void start_values(float (&sums)[HEAD_DIM / 2], const u32 (&weights)[TILE_KEYS / 16][4], const Tiles& tiles) {
  pin(sums);
  begin_products();
#pragma unroll
  for (int k = 0; k < TILE_KEYS / 16; ++k) {
    wgmma_bf16<true>(sums, weights[k], across_tokens<HEAD_DIM>(tiles.value_plane(), k), true);
  }
  commit_products();
}

// Waits for the oldest batch but `PENDING`, and frees the stage that it read.
template <int PENDING, int COUNT>
INLINE void finish(float (&results)[COUNT], Ring<STAGES>& ring) {
  wait_for_products<PENDING>();
  pin(results);
  if (lane_id() == 0) ring.empty().arrive();
  ring.advance();
}

// So that the next job's queries are in L2 when this one ends.
INLINE void prefetch_queries(const Prefill& prefill, const Job& job) {
  const Place place(job, lane_id() % 2);
  const bf16* query = prefill.queries[place.row] + place.head * QUERY_DIM;
#pragma unroll
  for (int at = 0; at < QUERY_DIM; at += 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(query + at));
}

INLINE void attend_jobs(const Step& step, const Prefill& prefill, Tiles tiles, int group) {
  const auto wait_for_turn = [&] { sync_threads<2 * WARPGROUP>(1 + group); };
  const auto pass_turn = [&] { signal_threads<2 * WARPGROUP>(2 - group); };
  if (group == 1) pass_turn();

  JobQueries raw;
  Job job(prefill, blockIdx.x);
  load_queries(raw, step, prefill, job);
  for (bool more = true; more;) {
    u32 query[QUERY_DIM / 16][4], weights[TILE_KEYS / 16][4];
    float scores[TILE_KEYS / 2];
    raw.rotate_into(query);
    more = job.next >= 0;

    tiles.keys.wait_until_full();
    wait_for_turn();
    start_scores(scores, query, tiles);
    pass_turn();
    if (more) prefetch_queries(prefill, Job(prefill, job.next));
    Attention attention(prefill, job);
    finish<0>(scores, tiles.keys);
    attention.weigh(scores, 0, prefill.scale);
    if (IN_ROUNDS) attention.softmax.rescale(attention.sums);
    pack_weights(weights, scores);
    if (TILE_KEYS < job.band.keys) tiles.keys.wait_until_full();

    for (int first_key = TILE_KEYS; first_key < job.band.keys; first_key += TILE_KEYS) {
      tiles.values.wait_until_full();
      wait_for_turn();
      start_scores(scores, query, tiles);
      start_values(attention.sums, weights, tiles);
      pass_turn();
      finish<1>(scores, tiles.keys);
      attention.weigh(scores, first_key, prefill.scale);
      pin(scores);
      // Here its branch also keeps the assembler from moving the next wait ahead of the softmax.
      if (first_key + TILE_KEYS < job.band.keys) tiles.keys.wait_until_full();
      finish<0>(attention.sums, tiles.values);
      attention.softmax.rescale(attention.sums);
      pack_weights(weights, scores);
    }

    const Job next(prefill, max(job.next, 0));
    tiles.values.wait_until_full();
    start_values(attention.sums, weights, tiles);
    load_queries(raw, step, prefill, next);
    finish<0>(attention.sums, tiles.values);
    attention.store(prefill, job);
    job = next;
  }
  if (group == 0) wait_for_turn();
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) prefill_hopper(Step step, Prefill prefill) {
  extern __shared__ __align__(1024) u8 shared[];
  const Tiles tiles(shared_address(shared));
  pdl_launch_dependents();
  if (threadIdx.x == 0) {
    tiles.keys.init(TILE_PAGES, 8);
    tiles.values.init(TILE_PAGES, 8);
    publish_barriers();
  }
  __syncthreads();
  pdl_wait();
  const int group = warp_id() / 4;
  if (group == 2) {
    shrink_registers<24>();
    if (threadIdx.x < 2 * WARPGROUP + TILE_PAGES) load_jobs(step, prefill, tiles);
  } else {
    grow_registers<240>();
    attend_jobs(step, prefill, tiles, group);
  }
}
