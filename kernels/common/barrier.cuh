// Hopper's barriers in shared memory, the ring of stages that they guard, and barriers among warps and blocks.
#pragma once
#include "common/memory.cuh"

// Several seconds: far longer than any earlier kernel runs.
constexpr i64 WAIT_LIMIT_CLOCKS = 1ll << 33;

// Fails the kernel by a store to the null address. With a `trap` in two of its roles, the assembler holds both to the
// registers that the kernel starts with, whatever `grow_registers` asks for.
INLINE void fault() { asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(0ull)); }

INLINE int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Where a shared address lies in another block of the cluster.
INLINE u32 address_in_block(u32 address, int rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// A phase ends when its arrivals, and the bytes that they announced, are all in. Phases alternate 0, 1, 0.
struct Barrier {
  u32 address;  // of eight bytes of shared memory

  // Follow with `publish_barriers` and a barrier of the block or cluster.
  INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  INLINE void arrive_in_block(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(address, rank)) : "memory");
  }

  INLINE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Arrives when this thread's `copy_async`s so far have landed.
  INLINE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Until `phase` has ended. A new barrier counts phase 1 as ended.
  INLINE void wait(u32 phase) const {
    if (has_ended(phase)) return;
    const i64 start = clock64();
    while (!has_ended(phase)) {
      if (clock64() - start > WAIT_LIMIT_CLOCKS) fault();
    }
  }

  // Never waits.
  INLINE bool is_over(u32 phase) const {
    u32 over;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(over)
                 : "r"(address), "r"(phase)
                 : "memory");
    return over;
  }

 private:
  // May wait a little.
  INLINE bool has_ended(u32 phase) const {
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address), "r"(phase)
                 : "memory");
    return ended;
  }
};

// Stores in another block of the cluster, where it counts as eight bytes towards that block's barrier.
INLINE void send_to_block(int rank, u32 address, float2 value, Barrier full) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                   address_in_block(address, rank)),
               "f"(value.x), "f"(value.y), "r"(address_in_block(full.address, rank))
               : "memory");
}

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// One thread's place in a ring of stages. Loaders call `wait_until_empty` and fill `full()`; readers call
// `wait_until_full` and arrive on `empty()`. Both then `advance`.
template <int STAGES>
struct Ring {
  static constexpr int BYTES = 16 * STAGES;

  u32 barriers;  // the shared address of BYTES bytes
  int stage = 0;
  u32 phase = 0;

  INLINE void init(int loader_arrivals, int reader_arrivals) const {
    for (int i = 0; i < STAGES; ++i) {
      Barrier{barriers + 16 * i}.init(loader_arrivals);
      Barrier{barriers + 16 * i + 8}.init(reader_arrivals);
    }
  }

  INLINE Barrier full() const { return {barriers + 16 * stage}; }
  INLINE Barrier empty() const { return {barriers + 16 * stage + 8}; }
  INLINE bool is_full() const { return full().is_over(phase); }
  INLINE void wait_until_full() const { full().wait(phase); }
  INLINE void wait_until_empty() const { empty().wait(phase ^ 1); }

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// Numbered barriers among `THREADS` threads, in whole warps. Number 0 belongs to `__syncthreads`.
template <int THREADS>
INLINE void sync_threads(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

// Counts towards a `sync_threads` without waiting for it.
template <int THREADS>
INLINE void signal_threads(int number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}

// Among all of a cluster's threads that have not ended. It has no fence, so it orders nothing but `publish_barriers`.
INLINE void meet_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
