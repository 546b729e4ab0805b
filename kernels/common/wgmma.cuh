// WGMMA, Hopper's asynchronous MMA: a warpgroup (four aligned warps) computes d (64 x N) += a * b.
//
// Operands in shared memory are tiles of 128-byte rows, swizzled as `swizzled` says and aligned to 1024 bytes. Warp w's
// lane l holds row 16w + l / 4 of d: columns 8i + 2(l % 4) and the next in d[4i] and d[4i + 1], and the same columns of
// the row eight below in d[4i + 2] and d[4i + 3]. N follows from the size of `d`: 8, or a multiple of 16.
//
// A group is `wgmma_fence`, some WGMMAs and `wgmma_commit`; `wgmma_wait` and `fence_operands` come before d is read.
#pragma once
#include "common/types.cuh"

constexpr int WARPGROUP = 128;

// Where a tile holds the 16-byte `chunk` of `row`.
INLINE u32 swizzled(int row, int chunk) { return 128 * row + 16 * (chunk ^ (row % 8)); }

// The descriptor of an operand whose rows run along k. The next WGMMA along k starts 32 bytes on.
INLINE u64 k_major_descriptor(u32 address) { return u64(0x40000040) << 32 | (address & 0x3ffff) >> 4; }

// The descriptor of a bf16 `b` with a row for each k, such as attention's V: tiles of 64 columns, `tile_bytes` apart.
// The next WGMMA along k starts 16 rows on.
INLINE u64 n_major_descriptor(u32 address, u32 tile_bytes) {
  return k_major_descriptor(address) | tile_bytes >> 4 << 16;
}

// Moves a descriptor's address on by `bytes`.
INLINE u64 advance_descriptor(u64 operand, u32 bytes) {
  return operand & 0xffffffff00000000 | u32(operand) + bytes / 16;
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `PENDING` of the warp's WGMMA groups are unfinished.
template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving any use of these registers across this point.
template <int COUNT>
INLINE void fence_operands(float (&d)[COUNT]) {
#pragma unroll
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

// A whole warpgroup gives registers up, or takes them. Each role must be a branch of one if/else.
template <int REGISTERS>
INLINE void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
INLINE void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Inline PTX must spell out every register, so macros define these for each N. Without `add`, d is overwritten.
//   wgmma_e4m3(d, u64 a, u64 b, add)                    32 of k
//   wgmma_bf16<N_MAJOR>(d, u64 a, u64 b, add)           16 of k
//   wgmma_bf16<N_MAJOR>(d, u32 (&a)[4], u64 b, add)     16 of k; each warp's 16 rows of a as `mma_bf16` takes them
// clang-format off
#define WGMMA(SHAPE, COUNT, ADD, OPERANDS) \
  "{ .reg .pred add; setp.ne.u32 add, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" SHAPE \
  " {" NAMES_##COUNT "}, " OPERANDS "; }"

#define DEFINE_WGMMA(N, COUNT, I1, I2, I3, I4, I5, I6) \
  INLINE void wgmma_e4m3(float (&d)[COUNT], u64 a, u64 b, bool add) { \
    asm volatile(WGMMA(#N "k32.f32.e4m3.e4m3", COUNT, COUNT, "%" #I1 ", %" #I2 ", add, 1, 1") \
                 : VALUES_##COUNT : "r"(u32(add)), "l"(a), "l"(b)); \
  } \
  template <bool N_MAJOR = false> \
  INLINE void wgmma_bf16(float (&d)[COUNT], u64 a, u64 b, bool add) { \
    asm volatile(WGMMA(#N "k16.f32.bf16.bf16", COUNT, COUNT, "%" #I1 ", %" #I2 ", add, 1, 1, 0, %" #I3) \
                 : VALUES_##COUNT : "r"(u32(add)), "l"(a), "l"(b), "n"(int(N_MAJOR))); \
  } \
  template <bool N_MAJOR = false> \
  INLINE void wgmma_bf16(float (&d)[COUNT], const u32 (&a)[4], u64 b, bool add) { \
    asm volatile(WGMMA(#N "k16.f32.bf16.bf16", COUNT, COUNT, \
                       "{%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5 ", add, 1, 1, %" #I6) \
                 : VALUES_##COUNT \
                 : "r"(u32(add)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(N_MAJOR))); \
  }

#define FOUR_VALUES(I) "+f"(d[I]), "+f"(d[I + 1]), "+f"(d[I + 2]), "+f"(d[I + 3])
#define EIGHT_VALUES(I) FOUR_VALUES(I), FOUR_VALUES(I + 4)
#define VALUES_4 FOUR_VALUES(0)
#define VALUES_8 EIGHT_VALUES(0)
#define VALUES_16 VALUES_8, EIGHT_VALUES(8)
#define VALUES_24 VALUES_16, EIGHT_VALUES(16)
#define VALUES_32 VALUES_24, EIGHT_VALUES(24)
#define VALUES_40 VALUES_32, EIGHT_VALUES(32)
#define VALUES_48 VALUES_40, EIGHT_VALUES(40)
#define VALUES_56 VALUES_48, EIGHT_VALUES(48)
#define VALUES_64 VALUES_56, EIGHT_VALUES(56)
#define VALUES_72 VALUES_64, EIGHT_VALUES(64)
#define VALUES_80 VALUES_72, EIGHT_VALUES(72)
#define VALUES_88 VALUES_80, EIGHT_VALUES(80)
#define VALUES_96 VALUES_88, EIGHT_VALUES(88)
#define VALUES_104 VALUES_96, EIGHT_VALUES(96)
#define VALUES_112 VALUES_104, EIGHT_VALUES(104)
#define VALUES_120 VALUES_112, EIGHT_VALUES(112)
#define VALUES_128 VALUES_120, EIGHT_VALUES(120)

#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_24 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_32 NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_48 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_56 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_64 NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_72 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_80 NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_88 NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_96 NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_104 NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_112 NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_120 NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_128 NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on
