// TMA (the tensor memory accelerator, from Hopper on): one thread moves a whole tile between global and shared memory.
// Coordinates go innermost first. A tile's overhang reads as zero, counts towards the barrier's bytes, and is not
// stored.
#pragma once
#include "common/barrier.cuh"

// Made by the driver from Rust's `TensorMap`. A kernel takes it as `const __grid_constant__ TensorMap`.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// How long L2 should keep what a copy moves.
enum class CacheHint : u64 {
  EVICT_NORMAL = 0x1000000000000000,
  EVICT_FIRST = 0x12f0000000000000,
  EVICT_LAST = 0x14f0000000000000
};

// True in one lane of a whole warp. Unlike a test of the lane's id, it lets the compiler use uniform registers.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

INLINE void tma_load(u32 to, const TensorMap& map, Mbarrier full, int x, int y,
                     CacheHint hint = CacheHint::EVICT_NORMAL) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(x), "r"(y), "l"(u64(hint))
      : "memory");
}

INLINE void tma_load(u32 to, const TensorMap& map, Mbarrier full, int x, int y, int z,
                     CacheHint hint = CacheHint::EVICT_NORMAL) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "l"(u64(hint))
      : "memory");
}

// Loads a tile into the same place in each of the cluster's `BLOCKS` blocks, whose barriers each count the bytes.
template <int BLOCKS>
INLINE void tma_load_multicast(u32 to, const TensorMap& map, Mbarrier full, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(x), "r"(y), "h"(u16((1 << BLOCKS) - 1))
      : "memory");
}

// A bulk copy of consecutive bytes, with no tensor map. Both addresses and the count are multiples of 16.
INLINE void tma_load_1d(u32 to, const void* from, u32 bytes, Mbarrier full, CacheHint hint = CacheHint::EVICT_NORMAL) {
  // Consumer Blackwell only emulates a load into a cluster. Its compilers all know the other form; Hopper's may not.
#if __CUDA_ARCH__ >= 1200
#define OWN_SHARED "shared::cta"
#else
#define OWN_SHARED "shared::cluster"
#endif
  asm volatile("cp.async.bulk." OWN_SHARED
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
               "l"(from), "r"(bytes), "r"(full.address), "l"(u64(hint))
               : "memory");
#undef OWN_SHARED
}

// The same, into each of the cluster's `BLOCKS` blocks.
template <int BLOCKS>
INLINE void tma_load_1d_multicast(u32 to, const void* from, u32 bytes, Mbarrier full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(full.address), "h"(u16((1 << BLOCKS) - 1))
      : "memory");
}

// Orders ordinary accesses to shared memory before those of TMA and of WGMMA. Each writer calls it ahead of the barrier
// that hands the memory over.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void tma_store(const TensorMap& map, u32 from, int x, int y, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;" ::"l"(&map),
      "r"(from), "r"(x), "r"(y), "l"(u64(hint))
      : "memory");
}

INLINE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most `PENDING` of this thread's committed stores still read shared memory, which a block must not
// leave while any does.
template <int PENDING>
INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// The inverses of `ldmatrix` and `ldmatrix_trans`.
INLINE void stmatrix(u32 address, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
}

INLINE void stmatrix_trans(u32 address, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}
