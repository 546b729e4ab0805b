// Loads, asynchronous copies and prefetches that every supported card has.
#pragma once
#include "common/types.cuh"

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// A load that stays on its side of `pdl_wait`. The assembler would sink a `.nc` load to its first use.
INLINE uint4 load_streaming(const void* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
}

// A predicated load: with no branch, many of these are in flight together. L2 drops what IS_LAST_USE first.
template <bool IS_LAST_USE = false>
INLINE uint4 load_or_zero(const void* from, bool real) {
  uint4 v = {0, 0, 0, 0};
#define LOAD(HINT)                                                                                               \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p ld.global" HINT ".v4.u32 {%0, %1, %2, %3}, [%4];\n}" \
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)                                                      \
               : "l"(from), "r"(int(real)))
  if constexpr (IS_LAST_USE) {
    LOAD(".cs");
  } else {
    LOAD("");
  }
#undef LOAD
  return v;
}

INLINE float load_constant(const float* from) {
  float value;
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(value) : "l"(from));
  return value;
}

// Copies 16 bytes to shared memory, or writes zeros there. It takes no cache hint: with one, NVRTC 13.0 can emit an
// illegal instruction.
INLINE void cp_async(u32 to, const void* from, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

// Likewise, 8 bytes.
INLINE void cp_async_8(u32 to, const void* from, bool real) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(real ? 8 : 0) : "memory");
}

// As `cp_async`, for 4, 8 or 16 bytes.
template <int BYTES>
INLINE void copy_bytes(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(BYTES) : "memory");
}

INLINE void copy_scale(u32 to, const void* from) { copy_bytes<sizeof(float)>(to, from); }

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `PENDING` of this thread's committed groups are unfinished.
template <int PENDING>
INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Starts to bring `bytes`, a multiple of 16, into L2.
INLINE void prefetch_l2(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
  for (u32 at = 0; at < bytes; at += 128) asm volatile("prefetch.global.L2 [%0];" ::"l"((const u8*)from + at));
#endif
}
