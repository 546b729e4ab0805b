// How pages reach the ring of `kernel.cuh`.
//
// The CLUSTER blocks of a cluster hold different heads, so each loads a part of a page for all of them. An FP8 page is
// widened where it lands: eight tokens arrive in the upper half of the room that they will fill.
#pragma once
#include "attention/mla_wide/block.cuh"

constexpr int EIGHT_BYTES = plane_bytes(KV_LORA_RANK, 8);

INLINE void load_for_cluster(u8* to, const u8* from, u32 bytes, Mbarrier landed) {
  if constexpr (CLUSTER == 1) return tma_load_1d(shared_address(to), from, bytes, landed);
  tma_load_1d_multicast<CLUSTER>(shared_address(to), from, bytes, landed);
}

// One thread loads the page at `shared.ahead` into a free stage, and prefetches the next into L2.
INLINE void load_page(Shared& shared, const BatchParams& batch, const u8* cache, u32 index) {
  const int part = blockIdx.x % CLUSTER;
  const Mbarrier landed = shared.landed.of(index);
  Stage& stage = shared.stages[index % STAGES];
  const u8* page = cache + i64(shared.ahead.page) * MLA_PAGE_BYTES;
  if (index > 0) shared.work_of(index) = {batch, shared.ahead};
  // Only this step's tokens come from the kernel before.
  if (shared.ahead.first_new() < PAGE_TOKENS) pdl_wait();
  landed.arrive_expect_tx(MLA_PAGE_BYTES);
  if constexpr (FP8_KV_CACHE) {
#pragma unroll 1
    for (int at = part * EIGHT_BYTES; at < sizeof(stage.latents); at += CLUSTER * EIGHT_BYTES) {
      load_for_cluster(stage.latents + at + EIGHT_BYTES / 2, page + at / 2, EIGHT_BYTES / 2, landed);
    }
    constexpr int BYTES = sizeof(stage.keys) / CLUSTER;
    load_for_cluster(stage.keys + part * BYTES, page + ROPE_KEYS_START + part * BYTES, BYTES, landed);
  } else {
    constexpr int BYTES = MLA_PAGE_BYTES / CLUSTER;
    load_for_cluster(stage.latents + part * BYTES, page + part * BYTES, BYTES, landed);
  }
  shared.ahead.advance(batch);
  if (shared.ahead.tiles_left <= 0) return;
  prefetch_l2(cache + i64(shared.ahead.page) * MLA_PAGE_BYTES + part * (MLA_PAGE_BYTES / CLUSTER),
              MLA_PAGE_BYTES / CLUSTER);
}

// Each of the VALUE_WARPS warps widens eight tokens of an FP8 page, from the front, which never overtakes its source.
INLINE void widen_page(Shared& shared, u32 index, int warp) {
  constexpr int TOGETHER = 4;
  u8* own = shared.stages[index % STAGES].latents + warp * EIGHT_BYTES;
  shared.landed.wait(index);
#pragma unroll
  for (int first = 0; first < EIGHT_BYTES / 16; first += 32 * TOGETHER) {
    uint2 pieces[TOGETHER];
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      pieces[i] = reinterpret_cast<const uint2*>(own + EIGHT_BYTES / 2)[first + 32 * i + lane_id()];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      const auto [low, high] = pieces[i];
      reinterpret_cast<uint4*>(own)[first + 32 * i + lane_id()] = {e4m3_to_f16(low), e4m3_to_f16(low >> 16),
                                                                   e4m3_to_f16(high), e4m3_to_f16(high >> 16)};
    }
  }
  fence_proxy_async();
  __syncwarp();
  if (lane_id() == 0) shared.widened.of(index).arrive();
}
