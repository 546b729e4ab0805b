// Hopper's copy engine: one thread moves a whole tile between global and shared memory.
// Coordinates go innermost first. A tile's overhang reads as zero, counts towards the barrier's bytes, and is not
// stored.
#pragma once
#include "common/barrier.cuh"

// Made by the driver from Rust's `TensorMap`. A kernel takes it as `const __grid_constant__ TensorMap`.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// How long L2 should keep what a copy moves.
enum class Keep : u64 { NORMALLY = 0x1000000000000000, BRIEFLY = 0x12f0000000000000, LONG = 0x14f0000000000000 };

// True in one lane of a whole warp. Unlike a test of the lane's id, it lets the compiler use uniform registers.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

INLINE void load_tile(u32 to, const TensorMap& map, Barrier full, int x, int y, Keep keep = Keep::NORMALLY) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(x), "r"(y), "l"(u64(keep))
      : "memory");
}

INLINE void load_tile(u32 to, const TensorMap& map, Barrier full, int x, int y, int z, Keep keep = Keep::NORMALLY) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(x), "r"(y), "r"(z), "l"(u64(keep))
      : "memory");
}

// Into the same place in each of the cluster's `BLOCKS` blocks, whose barriers each count the bytes.
template <int BLOCKS>
INLINE void broadcast_tile(u32 to, const TensorMap& map, Barrier full, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(x), "r"(y), "h"(u16((1 << BLOCKS) - 1))
      : "memory");
}

// Consecutive bytes. Both addresses and the count are multiples of 16.
INLINE void load_bytes(u32 to, const void* from, u32 bytes, Barrier full, Keep keep = Keep::NORMALLY) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(full.address), "l"(u64(keep))
      : "memory");
}

// Orders ordinary accesses to shared memory before those of the copy engine and of WGMMA. Each writer calls it ahead
// of the barrier that hands the memory over.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void store_tile(const TensorMap& map, u32 from, int x, int y, Keep keep) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;" ::"l"(&map),
      "r"(from), "r"(x), "r"(y), "l"(u64(keep))
      : "memory");
}

INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until at most `PENDING` of this thread's committed groups still read shared memory. A block must not end before.
template <int PENDING>
INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// The inverses of `load_matrices` and `load_matrices_transposed`.
INLINE void store_matrices(u32 address, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
               "r"(r[2]), "r"(r[3])
               : "memory");
}

INLINE void store_matrices_transposed(u32 address, const u32 (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]),
               "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}
