// The split-K reduction, through the distributed shared memory of a cluster whose blocks each hold a part of the sum.
#pragma once
#include "gemm/deepgemm/block.cuh"

// Counts the bytes that have come for a warp.
INLINE Mbarrier inbox_barrier(int warp) { return {shared_address(INBOX_BARRIERS_AT) + 8 * warp}; }

// `to` and `arrived` are addresses in another block.
INLINE void send_four(u32 to, const float* values, u32 arrived) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(arrived)
      : "memory");
}

// The blocks take turns to own a warp's tokens. Each sends its part to where the owner's ring was, and the owner adds
// the parts in order. Returns whether this warp now has whole sums.
INLINE bool reduce_split_k(Accumulators& sums, int warp, bool has_tokens) {
  constexpr int QUADS = TILE_ROWS / 8;
  constexpr int QUAD_BYTES = 32 * sizeof(float4);
  constexpr int PART_BYTES = QUADS * QUAD_BYTES;
  static_assert(SPLIT_K == 1 || ceil_div(TILE_TOKENS / 16, SPLIT_K) * SPLIT_K * PART_BYTES <= STAGES * STAGE_BYTES);
  const int part = blockIdx.x % SPLIT_K;
  const int owner = warp % SPLIT_K;
  const int inbox = (warp - owner) * PART_BYTES + lane_id() * sizeof(float4);
  const Mbarrier arrived = inbox_barrier(warp);
  if (has_tokens && owner == part && lane_id() == 0) arrived.arrive_expect_tx((SPLIT_K - 1) * PART_BYTES);
  cluster_sync();
  if (!has_tokens) return false;

  const int own = inbox + part * PART_BYTES;
  if (owner != part) {
    const u32 to = map_shared_rank(shared_address(own), owner);
    const u32 counter = map_shared_rank(arrived.address, owner);
#pragma unroll
    for (int i = 0; i < QUADS; ++i) send_four(to + i * QUAD_BYTES, sums + 4 * i, counter);
    return false;
  }
#pragma unroll
  for (int i = 0; i < QUADS; ++i) {
    shared_at<float4>(own + i * QUAD_BYTES) = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  }
#pragma unroll
  for (float& sum : sums) sum = 0.0f;
  arrived.wait(0);
#pragma unroll(TILE_ROWS == 64 ? 2 : 1)
  for (int from = 0; from < SPLIT_K; ++from) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      const float4 v = shared_at<float4>(inbox + from * PART_BYTES + i * QUAD_BYTES);
      sums[4 * i] += v.x, sums[4 * i + 1] += v.y, sums[4 * i + 2] += v.z, sums[4 * i + 3] += v.w;
    }
  }
  return true;
}
