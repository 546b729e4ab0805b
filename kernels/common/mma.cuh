// Warp-level MMA (`mma.sync`) and `ldmatrix`. With g = lane / 4 and t = lane % 4, a 16x8 result holds (row g, columns
// 2t and 2t + 1) in c[0] and c[1], and the same columns of row g + 8 in c[2] and c[3].
#pragma once
#include "common/types.cuh"

// c += a (16x16) * b (16x8). Each register is two consecutive k: a[0] = (row g, k 2t), a[1] = (g + 8, 2t),
// a[2] = (g, 2t + 8), a[3] = (g + 8, 2t + 8); b0 = (column g, k 2t), b1 = (g, 2t + 8).
INLINE void mma_bf16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four 8x8 matrices of 16-bit values; lanes 8i to 8i + 7 give the shared addresses of matrix i's rows.
INLINE void ldmatrix(u32 (&r)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}

INLINE void ldmatrix_trans(u32 (&r)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(address)
               : "memory");
}
