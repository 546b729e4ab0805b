// tcgen05 (UMMA), the MMA of the sm_100 family: one thread issues d (M x N) += a * b, with d in tensor memory (TMEM).
//
// TMEM has 128 lanes of 512 f32 columns. With M = 128 row r of d is lane r; with M = 64 each 16 rows take the first
// half of 32 lanes. Warp w reaches only the 32 lanes from 32 (w % 4). Operands are tiles as in `wgmma.cuh`.
//
// A barrier orders these instructions only between `tcgen05_fence_before_sync` and `tcgen05_fence_after_sync`.
#pragma once
#include "common/barrier.cuh"

constexpr int TMEM_COLUMNS = 512;

constexpr u32 tmem_address(int lane, int column) { return lane << 16 | column; }

// The shared memory descriptor of a K-major matrix.
constexpr u64 matrix_descriptor(u32 address, u64 eight_rows_bytes, u64 swizzle) {
  constexpr u64 LEADING_BYTES = 16;
  constexpr u64 VERSION = 1;
  return (address & 0x3ffff) >> 4 | LEADING_BYTES >> 4 << 16 | eight_rows_bytes >> 4 << 32 | VERSION << 46 |
         swizzle << 61;
}

// That of an operand with 128-byte rows. The next MMA along k starts 32 bytes on.
constexpr u64 smem_descriptor(u32 address) {
  constexpr u64 SWIZZLE_128 = 2;
  return matrix_descriptor(address, 8 * 128, SWIZZLE_128);
}

// The instruction descriptor of a dense MMA into f32, of two K-major operands in E4M3 or in bf16.
constexpr u32 instruction_descriptor(int m, int n, bool fp8) {
  const u32 f32 = 1;
  const u32 operands = fp8 ? 0 : 1;
  return f32 << 4 | operands << 7 | operands << 10 | n >> 3 << 17 | m >> 4 << 24;
}

INLINE void tcgen05_fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
INLINE void tcgen05_fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// One whole warp takes all of the SM's tensor memory, and leaves its address in the shared word at `slot`. That waits
// for any other block which holds some.
INLINE void tmem_alloc(u32 slot) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(slot), "n"(TMEM_COLUMNS)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

// The warp that allocated tensor memory must free it before the block ends.
INLINE void tmem_dealloc(u32 start) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(start), "n"(TMEM_COLUMNS) : "memory");
}

// One MMA over 32 bytes of k. Without `add`, d is overwritten. One thread's MMAs into the same d run in order.
template <int M, int N, bool FP8>
INLINE void tcgen05_mma(u32 d, u64 a, u64 b, bool add) {
  static_assert((M == 64 || M == 128) && N % 16 == 0 && N <= 256);
#define TCGEN05_MMA(KIND)                                                                       \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %4, 0; tcgen05.mma.cta_group::1.kind::" KIND \
               " [%0], %1, %2, %3, add; }" ::"r"(d),                                            \
               "l"(a), "l"(b), "r"(instruction_descriptor(M, N, FP8)), "r"(u32(add))            \
               : "memory")
  if constexpr (FP8) {
    TCGEN05_MMA("f8f6f4");
  } else {
    TCGEN05_MMA("f16");
  }
#undef TCGEN05_MMA
}

// Arrives once this thread's MMAs so far have ended. It needs no `tcgen05_fence_before_sync`.
INLINE void tcgen05_commit(Mbarrier barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier.address)
               : "memory");
}

// The same, on that barrier in each of the cluster's `BLOCKS` blocks.
template <int BLOCKS>
INLINE void tcgen05_commit_multicast(Mbarrier barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;" ::"r"(
          barrier.address),
      "h"(u16((1 << BLOCKS) - 1))
      : "memory");
}

// A whole warp reads 16 lanes by 32 columns, into the registers that `wgmma.cuh` gives 16 rows of d. They are
// not to be read before `tmem_wait`.
INLINE void tmem_load(u32 address, float (&d)[16]) {
  asm volatile(
      "tcgen05.ld.sync.aligned.16x256b.x4.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
      "[%16];"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]), "=f"(d[8]),
        "=f"(d[9]), "=f"(d[10]), "=f"(d[11]), "=f"(d[12]), "=f"(d[13]), "=f"(d[14]), "=f"(d[15])
      : "r"(address)
      : "memory");
}

// Waits for all of the thread's loads, which fill these registers.
template <int LOADS>
INLINE void tmem_wait(float (&d)[LOADS][16]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
  // Keeps the compiler from reading them any earlier.
#pragma unroll
  for (int i = 0; i < 16 * LOADS; ++i) asm volatile("" : "+f"(d[i / 16][i % 16]));
}
