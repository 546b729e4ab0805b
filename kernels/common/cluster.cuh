// Blocks of a cluster, from sm_90 on. Older cards never instantiate these.
#pragma once
#include "common/memory.cuh"

INLINE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Every thread of the cluster arrives. Also needed once before a block touches another's shared memory.
INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Stores at `local`'s place in the shared memory of block `rank`.
INLINE void store_in_block(int rank, float2* local, float2 value) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(local)), "r"(rank));
  asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};" ::"r"(remote), "f"(value.x), "f"(value.y) : "memory");
}
