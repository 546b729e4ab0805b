// tcgen05's block-scaled MMAs. Each row of `a` and of b has a scale factor for every 32 of k, or in NVFP4 every 16,
// which the tensor cores apply. M is always 128.
//
// Factors are bytes, four to a word. A *factor tile* has a word for each of 128 rows, in shared memory and then in four
// columns of tensor memory. The factors of 256 rows are two tiles, side by side.
#pragma once
#include "common/tcgen05.cuh"

constexpr int FACTOR_TILE_BYTES = 512;
constexpr int FACTOR_TILE_COLUMNS = 4;

// The types of `a`, of b and of their factors. E2M1 beside E4M3 has a gap of 8 bytes after every 16 codes.
enum class BlockScaled { E4M3_E4M3_UE8M0, E4M3_E2M1_UE8M0, E2M1_E2M1_UE4M3 };

// With UE8M0, `a` takes the first byte of its words and b byte `b_byte`. With UE4M3, an MMA takes whole words.
constexpr u32 block_scaled_descriptor(BlockScaled types, int n, int b_byte) {
  const u32 shape = n >> 3 << 17 | 128 >> 4 << 24;
  if (types == BlockScaled::E2M1_E2M1_UE4M3) return 1 << 7 | 1 << 10 | shape;
  const u32 b_type = types == BlockScaled::E4M3_E2M1_UE8M0 ? 5 : 0;
  const u32 ue8m0 = 1;
  return b_byte << 4 | b_type << 10 | ue8m0 << 23 | shape;
}

// As `smem_descriptor`, for 64-byte rows.
constexpr u64 narrow_smem_descriptor(u32 address) {
  constexpr u64 SWIZZLE_64 = 4;
  return matrix_descriptor(address, 8 * 64, SWIZZLE_64);
}

// A factor tile is 32 lines of 16 bytes, with no swizzle.
constexpr u64 factor_tile_descriptor(u32 address) { return matrix_descriptor(address, 8 * 16, 0); }

// A whole warp writes a factor tile, from `word_of(row)`. A line holds the words of four rows that are 32 apart.
template <typename WordOf>
INLINE void write_factor_tile(uint4* tile, WordOf word_of) {
  const int line = threadIdx.x % 32;
  tile[line] = {word_of(line), word_of(line + 32), word_of(line + 64), word_of(line + 96)};
}

// Copies a factor tile to each warp's 32 lanes. The thread's later MMAs run after it, and its next commit covers it.
INLINE void tcgen05_copy_factor_tile(u32 to, u32 from) {
  asm volatile("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(factor_tile_descriptor(from))
               : "memory");
}

// CUDA 12.9 renamed this, and only the new name suits a family's target.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1209
#define FACTOR_FOR_16 "block16"
#else
#define FACTOR_FOR_16 "scale_vec::4X"
#endif

// One MMA over 32 bytes of k, as `tcgen05_mma`. The factors are addresses in tensor memory.
template <BlockScaled TYPES, int N>
INLINE void tcgen05_mma_block_scaled(u32 d, u64 a, u64 b, u32 a_factors, u32 b_factors, int b_byte, bool add) {
#define TCGEN05_MMA(KIND)                                                                                      \
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %6, 0; tcgen05.mma.cta_group::1.kind::" KIND                \
               " [%0], %1, %2, %3, [%4], [%5], add; }" ::"r"(d),                                               \
               "l"(a), "l"(b), "r"(block_scaled_descriptor(TYPES, N, b_byte)), "r"(a_factors), "r"(b_factors), \
               "r"(u32(add))                                                                                   \
               : "memory")
  if constexpr (TYPES == BlockScaled::E2M1_E2M1_UE4M3) {
    TCGEN05_MMA("mxf4nvf4.block_scale." FACTOR_FOR_16);
  } else {
    TCGEN05_MMA("mxf8f6f4.block_scale");
  }
#undef TCGEN05_MMA
#undef FACTOR_FOR_16
}
