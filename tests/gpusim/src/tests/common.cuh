#define KERNEL extern "C" __global__ void

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

inline u32 shared(const void* pointer) { return __cvta_generic_to_shared(pointer); }

inline void init(u64* barrier, int arrivals) {
  if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared(barrier)), "r"(arrivals));
  __syncthreads();
}

inline void expect(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared(barrier)), "r"(bytes) : "memory");
}

inline void wait(u64* barrier) {
  asm volatile(
      "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra AGAIN; }" ::"r"(shared(barrier))
      : "memory");
}

inline void load_box(void* to, const void* map, int x, int y, u64* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(shared(to)), "l"(map), "r"(x), "r"(y), "r"(shared(barrier))
               : "memory");
}

// d (64 x 8) = a * b, with both operands in shared memory. The result is not waited for.
template <int B_IS_MN_MAJOR = 0>
inline void start_product(float (&d)[4], u64 a, u64 b) {
  asm volatile(
      "wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 0, 1, 1, 0, %6;"
      "wgmma.commit_group.sync.aligned;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "l"(a), "l"(b), "n"(B_IS_MN_MAJOR)
      : "memory");
}

inline void finish_product(float (&d)[4]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])::"memory");
}
