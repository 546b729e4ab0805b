// Causal paged prefill attention for GQA and MLA on TMA and WGMMA, warp-specialised as in FlashAttention-3.
// Constants: those of `prefill_tiles.cuh`.
//
// One producer warp loads, and two consumer warpgroups multiply, 64 rows each, with Q in registers. A warpgroup issues
// one tile's Q K^T together with the P V of the tile before. The two take turns at that (ping-pong), so that one's
// softmax runs during the other's GEMMs.
#include "attention/prefill_tiles.cuh"
#include "common/wgmma.cuh"

INLINE void issue_qk(float (&scores)[TILE_KEYS / 2], const u32 (&query)[QUERY_DIM / 16][4], const Tiles& tiles) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < QUERY_DIM / 16; ++k) {
    wgmma_bf16(scores, query[k], tiles.key_descriptor(k), k > 0);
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

// Waits until at most `PENDING` WGMMA groups are unfinished, and frees the stage that the finished one read, for each
// block that loads it.
template <int PENDING, int COUNT>
INLINE void finish(float (&results)[COUNT], Ring<STAGES>& ring, int cluster) {
  wgmma_wait<PENDING>();
  fence_operands(results);
  if (lane_id() < cluster) ring.empty().arrive_in_block(lane_id());
  ring.advance();
}

INLINE void attend_jobs(const BatchParams& batch, const PrefillParams& prefill, Tiles tiles, int warpgroup) {
  const auto wait_for_turn = [&] { named_barrier_sync<2 * WARPGROUP>(1 + warpgroup); };
  const auto pass_turn = [&] { named_barrier_arrive<2 * WARPGROUP>(2 - warpgroup); };
  if (warpgroup == 1) pass_turn();

  JobQueries raw;
  Job job(prefill, prefill.first_jobs[blockIdx.x]);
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
    finish<0>(scores, tiles.keys, prefill.cluster);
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
      finish<1>(scores, tiles.keys, prefill.cluster);
      attention.update(scores, first_key, prefill.scale);
      fence_operands(scores);
      // This wait's branch also keeps the assembler from moving the next wait ahead of the softmax.
      if (first_key + TILE_KEYS < job.tile.keys) tiles.keys.wait_until_full();
      finish<0>(attention.sums, tiles.values, prefill.cluster);
      attention.softmax.rescale(attention.sums);
      pack_probs(probs, scores);
    }

    const Job next(prefill, max(job.next, 0));
    tiles.values.wait_until_full();
    issue_pv(attention.sums, probs, tiles);
    load_queries(raw, batch, prefill, next);
    finish<0>(attention.sums, tiles.values, prefill.cluster);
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
    tiles.keys.init(TILE_PAGES, 8 * prefill.cluster);
    tiles.values.init(TILE_PAGES, 8 * prefill.cluster);
    fence_mbarrier_init();
  }
  __syncthreads();
  if (prefill.cluster > 1) cluster_sync();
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
