// Warp-specialised MLA decode, for so many queries to a context that arithmetic counts as much as memory: 64 heads and
// more, or a fold of rows with fewer. It computes what `mla_decode.cu` does. `wgmma.cuh` or `tcgen05.cuh` comes first.
// Constants: HEADS, CLUSTER.
//
// A block takes 64 queries (x) and one split (y), a page at a time. One warpgroup computes Q K^T and the softmax, and
// hands P over in shared memory. The other two each compute P V for half of the latent's columns, and keep the ring of
// pages filled. For sparse attention a "page" is 64 of a row's selected tokens.
#pragma once
#include "attention/mla_wide/pages.cuh"
#include "attention/mla_wide/scores.cuh"
#include "attention/mla_wide/selected.cuh"
#include "common/pdl.cuh"

// Frees a page's stage for the page that is STAGES later, and readies the page before that one.
INLINE void turn_ring(Shared& shared, const BatchParams& batch, const u8* cache, u32 index, int count) {
  __syncwarp();
  const bool is_refilled = int(index) + STAGES < count;
  if (is_refilled && lane_id() < CLUSTER) {
    CLUSTER > 1 ? shared.released.of(index).arrive_in_block(lane_id()) : shared.released.of(index).arrive();
  }
  if (is_refilled && threadIdx.x == LOADER) {
    shared.released.wait(index);
    load_page(shared, batch, cache, index + STAGES);
  }
  __syncwarp();
  if (FP8_KV_CACHE && int(index) + STAGES - 1 < count) widen_page(shared, index + STAGES - 1, warp_id() - 4);
}

INLINE void fill_ring(Shared& shared, const BatchParams& batch, const u8* cache, int count) {
#pragma unroll 1
  for (int index = 0; index < min(count, STAGES); ++index) {
    if constexpr (GATHERS) {
      SelectedRows selected;
      selected.load(batch, shared.work_of(index));
      selected.gather(shared, cache, index, warp_id() / 4 - 1);
      if (threadIdx.x == LOADER) shared.landed.of(index).arrive();
    } else if (threadIdx.x == LOADER) {
      load_page(shared, batch, cache, index);
    }
  }
  __syncwarp();
  // The loader may have to wait for earlier kernels, and they for another rank, which outlasts a wait for its pages.
  if (FP8_KV_CACHE) named_barrier_sync<32 * VALUE_WARPS>(AMONG_SUMMERS);
#pragma unroll 1
  for (int index = 0; index < min(count, STAGES - 1) && FP8_KV_CACHE; ++index) widen_page(shared, index, warp_id() - 4);
}

INLINE void sum_pages(Shared& shared, const BatchParams& batch, const SplitKvParams& split_kv, int count,
                      const bf16* absorbed, const u8* cache, float kv_scale) {
  const int warpgroup = warp_id() / 4 - 1;
  fill_ring(shared, batch, cache, count);
  SelectedRows selected;
  if (GATHERS && STAGES < count) selected.load(batch, shared.work_of(STAGES));
  for (u32 index = 0; int(index) < count;) {
    float sums[COLUMNS / 2] = {};
    int first_result, results;
    do {
      named_barrier_sync<2 * WARPGROUP>(handed_over(index, warpgroup));
      add_page(sums, shared, index, warpgroup);
      const PageWork& work = shared.work_of(index);
      first_result = work.first_result, results = work.is_ending ? work.queries : 0;
      if constexpr (GATHERS) {
        turn_gathered_ring(shared, batch, absorbed, cache, index++, count, warpgroup, selected);
      } else {
        turn_ring(shared, batch, cache, index++, count);
      }
    } while (__all_sync(ALL_LANES, results == 0));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      bf16* output = split_kv.outputs + i64(first_result + own_query(half)) * KV_LORA_RANK + warpgroup * COLUMNS;
      if (own_query(half) < results) store_sums(output, sums, half, FP8_KV_CACHE ? kv_scale : 1.0f);
    }
  }
}

// Each thread starts with 168.
template <int COUNT>
INLINE void set_registers() {
  if constexpr (COUNT > 168) {
    warpgroup_reg_alloc<COUNT>();
  } else {
    warpgroup_reg_dealloc<COUNT>();
  }
}

INLINE void run(const BatchParams& batch, const SplitKvParams& split_kv, const bf16* absorbed, const u8* cache,
                float scale, float kv_scale) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  claim_tensor_cores(shared);
  pdl_launch_dependents();
  const TileCursor tile(batch, split_kv, blockIdx.y);
  if (threadIdx.x == LOADER) {
    shared.landed.init(GATHERS ? GATHER_ARRIVALS : 1);
    shared.widened.init(VALUE_WARPS);
    shared.released.init(CLUSTER * VALUE_WARPS);
    shared.ahead = tile;
    shared.work[0] = {batch, tile};
#pragma unroll 1
    for (int index = 0; GATHERS && index < min(tile.tiles_left, WORK_SLOTS); ++index) {
      list_work(shared, batch, absorbed, index);
    }
  }
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_sync();
  if (warp_id() < 4) {
    set_registers<SCORER_REGISTERS>();
    score_pages(shared, split_kv, tile.tiles_left, absorbed, scale);
  } else {
    set_registers<SUMMER_REGISTERS>();
    sum_pages(shared, batch, split_kv, tile.tiles_left, absorbed, cache, kv_scale);
  }
  release_tensor_cores(shared);
}
