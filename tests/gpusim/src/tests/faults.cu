KERNEL past_global(int* out) { out[threadIdx.x + 1] = 0; }

KERNEL misaligned(int* out) { *(int2*)(out + 1) = {1, 2}; }

KERNEL past_shared(int* out) {
  __shared__ int tile[63];
  tile[threadIdx.x] = threadIdx.x;
  __syncthreads();
  *out = tile[*out];
}

KERNEL missing_barrier(int* out) {
  __shared__ int tile[64];
  tile[threadIdx.x] = threadIdx.x;
  __syncwarp();
  out[threadIdx.x] = tile[63 - threadIdx.x];
}

KERNEL blocks_collide(int* out) { ++out[threadIdx.x]; }

KERNEL tile_over_mbarrier(int*) {
  __shared__ u64 full;
  init(&full, 1);
  if (threadIdx.x == 63) full = 0, expect(&full, 0);
}

KERNEL barrier_too_large(int*) { asm volatile("bar.sync 1, 96;"); }

KERNEL endless_spin(volatile int* flag) {
  while (*flag == 0) {
  }
}

KERNEL traps(int*) { __trap(); }

inline void copy_expecting(int* in, int bytes) {
  __shared__ alignas(16) int tile[8];
  __shared__ u64 full;
  init(&full, 1);
  if (threadIdx.x == 0) {
    expect(&full, bytes);
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 32, [%2];"
                 :
                 : "r"(shared(tile)), "l"(in), "r"(shared(&full)));
  }
  wait(&full);
}

KERNEL too_few_bytes(int* in) { copy_expecting(in, 16); }
KERNEL too_many_bytes(int* in) { copy_expecting(in, 48); }

template <bool WAITS>
inline void arrive_next_door() {
  __shared__ u64 empty;
  u32 other;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other) : "r"(shared(&empty)), "r"(blockIdx.x ^ 1));
  init(&empty, 1);
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(other) : "memory");
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  if (WAITS) wait(&empty);
}

KERNEL ends_before_arrival() { arrive_next_door<false>(); }
KERNEL ends_after_arrival() { arrive_next_door<true>(); }

KERNEL waits_behind_predecessor() {
  __shared__ u64 full;
  init(&full, 1);
  if (threadIdx.x >= 32) return wait(&full);
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (threadIdx.x == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared(&full)) : "memory");
}

template <bool FENCES>
inline void product_of_zeros(float (&d)[4]) {
  __shared__ alignas(1024) uint4 tile[64];
  if (threadIdx.x < 64) tile[threadIdx.x] = {};
  if (FENCES) asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  start_product(d, shared(tile) / 16, shared(tile) / 16);
}

KERNEL missing_proxy_fence(int*) {
  float d[4];
  product_of_zeros<false>(d);
}

KERNEL product_before_and_after_wait(float* out) {
  float d[4];
  product_of_zeros<true>(d);
  if (threadIdx.x == 0) out[0] = d[0];
  finish_product(d);
  if (threadIdx.x == 0) out[1] = d[0];
}

KERNEL copy_before_and_after_wait(float* out) {
  __shared__ volatile float copy;
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group; cp.async.wait_group 1;"
               :
               : "r"(shared((float*)&copy)), "l"(out + 2)
               : "memory");
  out[0] = copy;
  asm volatile("cp.async.wait_group 0;" ::: "memory");
  out[1] = copy;
}

KERNEL increment(int* value) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  ++*value;
}

KERNEL write_early(int* value) { *value = 7; }

KERNEL read_early(volatile int* value) {
  const int early = *value;
  asm volatile("griddepcontrol.wait;" ::: "memory");
  *value = early + 1;
}
