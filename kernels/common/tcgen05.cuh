// The tensor cores of the sm_100 family: one thread starts d (M x N) += a * b, and d lies in tensor memory.
//
// Tensor memory has 128 lanes of 512 f32 columns. With M = 128 row r of d is lane r; with M = 64 each 16 rows take the
// first half of 32 lanes. Warp w reaches only the 32 lanes from 32 (w % 4). Operands are tiles as in `wgmma.cuh`.
//
// A barrier orders these instructions only between `publish_tensor_work` and `follow_tensor_work`.
#pragma once
#include "common/barrier.cuh"

constexpr int TENSOR_COLUMNS = 512;

constexpr u32 tensor_address(int lane, int column) { return lane << 16 | column; }

// The shared memory descriptor of 128-byte rows along k. The next product along k starts 32 bytes on.
constexpr u64 operand_descriptor(u32 address) {
  constexpr u64 LEADING_BYTES = 16, EIGHT_ROWS_BYTES = 1024, VERSION = 1, SWIZZLE_128 = 2;
  return (address & 0x3ffff) >> 4 | LEADING_BYTES >> 4 << 16 | EIGHT_ROWS_BYTES >> 4 << 32 | VERSION << 46 |
         SWIZZLE_128 << 61;
}

// The instruction descriptor of a dense product into f32, of two E4M3 or two bf16 operands whose rows run along k.
constexpr u32 product_descriptor(int m, int n, bool fp8) {
  const u32 f32 = 1, operands = fp8 ? 0 : 1;
  return f32 << 4 | operands << 7 | operands << 10 | n >> 3 << 17 | m >> 4 << 24;
}

INLINE void publish_tensor_work() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
INLINE void follow_tensor_work() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// One whole warp takes all of the SM's tensor memory, and leaves its address in the shared word at `slot`. That waits
// for any other block which holds some.
INLINE void take_tensor_memory(u32 slot) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(slot), "n"(TENSOR_COLUMNS)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

// The same warp must give it back before the block ends.
INLINE void free_tensor_memory(u32 start) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(start), "n"(TENSOR_COLUMNS) : "memory");
}

// 32 bytes of k. Without `add`, d is overwritten. One thread's products into the same d run in order.
template <int M, int N, bool FP8>
INLINE void start_product(u32 d, u64 a, u64 b, bool add) {
  static_assert((M == 64 || M == 128) && N % 16 == 0 && N <= 256);
#define PRODUCT(KIND)                                                                           \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %4, 0; tcgen05.mma.cta_group::1.kind::" KIND \
               " [%0], %1, %2, %3, add; }" ::"r"(d),                                            \
               "l"(a), "l"(b), "r"(product_descriptor(M, N, FP8)), "r"(u32(add))                \
               : "memory")
  if constexpr (FP8) {
    PRODUCT("f8f6f4");
  } else {
    PRODUCT("f16");
  }
#undef PRODUCT
}

// Arrives once this thread's products so far have ended. It needs no `publish_tensor_work`.
INLINE void arrive_after_products(Barrier barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(barrier.address)
               : "memory");
}

// A whole warp reads 16 lanes by 32 columns, into the registers that `wgmma.cuh` gives 16 rows of d.
INLINE void read_tensor_memory(u32 address, float (&d)[16]) {
  asm volatile(
      "tcgen05.ld.sync.aligned.16x256b.x4.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
      "[%16]; tcgen05.wait::ld.sync.aligned;"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]), "=f"(d[8]),
        "=f"(d[9]), "=f"(d[10]), "=f"(d[11]), "=f"(d[12]), "=f"(d[13]), "=f"(d[14]), "=f"(d[15])
      : "r"(address)
      : "memory");
}
