// The tcgen05 MMAs of attention. A bf16 `a` may lie in tensor memory: its rows in the lanes of d's, and
// two neighbours along k in each column.
#pragma once
#include "common/tcgen05.cuh"

// The columns of `a` for one MMA, which takes 16 of k.
constexpr int TMEM_STEP_COLUMNS = 8;

// WGMMA's descriptors of 128-byte swizzles lack only the version.
constexpr u64 from_wgmma_descriptor(u64 descriptor) { return descriptor | u64(1) << 46; }

constexpr u32 tmem_operand_instruction(int n, bool n_major, int m = 128) {
  return instruction_descriptor(m, n, false) | n_major << 16;
}

// d (M x N) += a * b. Without `add`, d is overwritten. With N_MAJOR, b has a row for each k, as attention's V does.
template <int N, bool N_MAJOR, int M = 128>
INLINE void tcgen05_mma_from_tmem(u32 d, u32 a, u64 b, bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.u32 add, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, add; }" ::"r"(
          d),
      "r"(a), "l"(b), "r"(tmem_operand_instruction(N, N_MAJOR, M)), "r"(u32(add))
      : "memory");
}

// The same with `a` in shared memory, and b N-major. With M = 64, d may start at lane 16.
template <int M, int N>
INLINE void tcgen05_mma_n_major(u32 d, u64 a, u64 b, bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.u32 add, %4, 0; tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, add; }" ::"r"(d),
      "l"(a), "l"(b), "r"(tmem_operand_instruction(N, true, M)), "r"(u32(add))
      : "memory");
}

// A whole warp reads 16 rows of d.
template <int COUNT>
INLINE void read_tmem(float (&values)[COUNT], u32 address) {
  float loaded[COUNT / 16][16];
#pragma unroll
  for (int load = 0; load < COUNT / 16; ++load) tmem_load(address + 32 * load, loaded[load]);
  tmem_wait(loaded);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) values[i] = loaded[i / 16][i % 16];
}

// A whole warp writes 16 rows of `a`, from the fragments that `mma_bf16` takes, and waits until they are there.
template <int STEPS>
INLINE void tmem_store_fragments(u32 address, const u32 (&a)[STEPS][4]) {
  static_assert(STEPS % 2 == 0);
#pragma unroll
  for (int i = 0; i < STEPS; i += 2) {
    asm volatile("tcgen05.st.sync.aligned.16x128b.x4.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};" ::"r"(
                     address + TMEM_STEP_COLUMNS * i),
                 "r"(a[i][0]), "r"(a[i][1]), "r"(a[i][2]), "r"(a[i][3]), "r"(a[i + 1][0]), "r"(a[i + 1][1]),
                 "r"(a[i + 1][2]), "r"(a[i + 1][3])
                 : "memory");
  }
  asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory");
}
