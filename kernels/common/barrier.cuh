// Hopper's mbarriers, the producer-consumer pipeline that they guard, named barriers, and cluster barriers.
#pragma once
#include "common/memory.cuh"

// Several seconds. An earlier kernel may wait longer for another rank, so no such wait may depend on one.
constexpr i64 WAIT_LIMIT_CLOCKS = 1ll << 33;

// Fails the kernel by a store to the null address. With a `trap` in two of its roles, the assembler holds both to the
// registers that the kernel starts with, whatever `warpgroup_reg_alloc` asks for.
INLINE void fault() { asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(0ull)); }

INLINE int block_rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Where a shared address lies in another block of the cluster (distributed shared memory).
INLINE u32 map_shared_rank(u32 address, int rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// A phase ends when its arrivals, and the bytes that they announced, are all in. Phases alternate 0, 1, 0.
struct Mbarrier {
  u32 address;  // of eight bytes of shared memory

  // Follow with `fence_mbarrier_init` and a barrier of the block or cluster.
  INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  // Its bytes may then be initialised again.
  INLINE void invalidate() const { asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(address) : "memory"); }

  INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  INLINE void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_shared_rank(address, rank)) : "memory");
  }

  INLINE void arrive_expect_tx(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Arrives when this thread's `cp_async`s so far have landed.
  INLINE void cp_async_arrive() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Waits until `phase` has ended. A new barrier counts phase 1 as ended.
  INLINE void wait(u32 phase) const {
    if (try_wait(phase)) return;
    const i64 start = clock64();
    while (!try_wait(phase)) {
      if (clock64() - start > WAIT_LIMIT_CLOCKS) fault();
    }
  }

  // Whether `phase` has ended. It never waits.
  INLINE bool test_wait(u32 phase) const {
    u32 over;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(over)
                 : "r"(address), "r"(phase)
                 : "memory");
    return over;
  }

 private:
  // Whether `phase` has ended, after a short wait at most.
  INLINE bool try_wait(u32 phase) const {
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address), "r"(phase)
                 : "memory");
    return ended;
  }
};

// Stores in another block of the cluster, where it counts as eight bytes towards that block's barrier.
INLINE void st_async_to_block(int rank, u32 address, float2 value, Mbarrier full) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                   map_shared_rank(address, rank)),
               "f"(value.x), "f"(value.y), "r"(map_shared_rank(full.address, rank))
               : "memory");
}

INLINE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// One thread's place in a pipeline's ring of stages. Producers call `wait_until_empty` and fill `full()`; consumers
// call `wait_until_full` and arrive on `empty()`. Both then `advance`.
template <int STAGES>
struct Ring {
  static constexpr int BYTES = 16 * STAGES;

  u32 barriers;  // the shared address of BYTES bytes
  int stage = 0;
  u32 phase = 0;

  INLINE void init(int loader_arrivals, int reader_arrivals) const {
    for (int i = 0; i < STAGES; ++i) {
      Mbarrier{barriers + 16 * i}.init(loader_arrivals);
      Mbarrier{barriers + 16 * i + 8}.init(reader_arrivals);
    }
  }

  INLINE Mbarrier full() const { return {barriers + 16 * stage}; }
  INLINE Mbarrier empty() const { return {barriers + 16 * stage + 8}; }
  INLINE bool is_full() const { return full().test_wait(phase); }
  INLINE void wait_until_full() const { full().wait(phase); }
  INLINE void wait_until_empty() const { empty().wait(phase ^ 1); }

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }

  // In a cluster, the other block's last releases must land before this one ends, or the card faults. `cluster_sync`
  // overtakes them.
  INLINE void wait_for_last_releases() {
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i, advance()) wait_until_empty();
  }
};

// A named barrier among `THREADS` threads, in whole warps. Number 0 belongs to `__syncthreads`.
template <int THREADS>
INLINE void named_barrier_sync(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

// Counts towards a `named_barrier_sync` without waiting for it.
template <int THREADS>
INLINE void named_barrier_arrive(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

// A barrier among all of a cluster's threads that have not ended. It is relaxed, so it orders nothing but
// `fence_mbarrier_init`.
INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
