__constant__ int PRIMES[4] = {2, 3, 5, 7};

__noinline__ int collatz_steps(int n) {
  int steps = 0;
  for (; n > 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  return steps;
}

KERNEL diverge_and_sum(int* out) {
  __shared__ int sums[3];
  int table[4];
  for (int i = 0; i < 4; ++i) table[i] = collatz_steps(threadIdx.x + i) * PRIMES[(threadIdx.x + i) % 4];
  int sum = table[threadIdx.x / 3 % 4];
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  const int odd = __syncthreads_count(threadIdx.x % 2);
  if (threadIdx.x == 0) atomicAdd(out, sums[0] + sums[1] + sums[2] + odd);
}

KERNEL maths(const float* in, float* out) {
  const float x = in[threadIdx.x];
  const float results[] = {expf(-x), logf(x),       log1pf(x), sinf(x),
                           tanhf(x), powf(x, 1.7f), roundf(x), float(exp(double(-x)))};
  for (int i = 0; i < 8; ++i) out[8 * threadIdx.x + i] = results[i];
}

KERNEL wait_for_last_block(volatile int* flags) {
  if (blockIdx.x + 1 < gridDim.x && threadIdx.x == 0) {
    while (flags[blockIdx.x + 1] == 0) __nanosleep(20);
  }
  __syncthreads();
  if (threadIdx.x == 40) flags[blockIdx.x] = flags[blockIdx.x + 1] + 1;
}

KERNEL swap_flags(volatile int* mine, volatile int* theirs) {
  *mine = 1;
  while (*theirs == 0) __nanosleep(20);
}

KERNEL pass_round_cluster(int* out) {
  __shared__ int inbox;
  u32 next;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(next) : "r"(shared(&inbox)), "r"((blockIdx.x + 1) % 4));
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(next), "r"(blockIdx.x) : "memory");
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  out[blockIdx.x] = inbox;
}

KERNEL send_round_cluster(int* out) {
  __shared__ int inbox;
  __shared__ u64 full;
  u32 to, counter;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(to) : "r"(shared(&inbox)), "r"((blockIdx.x + 1) % 4));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(counter) : "r"(shared(&full)), "r"((blockIdx.x + 1) % 4));
  init(&full, 1);
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(to), "r"(blockIdx.x),
               "r"(counter)
               : "memory");
  expect(&full, 4);
  wait(&full);
  out[blockIdx.x] = inbox;
}

// Writes a warp's 16 rows of a matrix with 8 columns.
inline void store_rows(float* out, const float (&d)[4]) {
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int i = 0; i < 4; ++i) out[8 * (row + i / 2 * 8) + column + i % 2] = d[i];
}

// a is 64 x 16 and b is 16 x 8, both row-major.
KERNEL product_by_mma(const uint4* a, const uint4* b, float* out) {
  __shared__ uint4 a_tile[128], b_tile[16];
  const int lane = threadIdx.x % 32;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared(a_tile + threadIdx.x)), "l"(a + threadIdx.x));
  if (threadIdx.x < 16) b_tile[lane] = b[lane];
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
  u32 x[4], y[2];
  float d[4] = {};
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(shared(a_tile + threadIdx.x - lane + lane % 16 * 2 + lane / 16)));
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(y[0]), "=r"(y[1])
               : "r"(shared(b_tile + lane % 16)));
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
  store_rows(out, d);
}

// The same product from boxes with rows of `*row_bytes`, which overhang both matrices.
KERNEL product_by_wgmma(const void* a, const void* b, const int* row_bytes, float* out) {
  __shared__ alignas(1024) u8 a_tile[64 * 128], b_tile[16 * 128];
  __shared__ u64 full;
  init(&full, 1);
  if (threadIdx.x == 0) {
    expect(&full, (64 + 16) * *row_bytes);
    load_box(a_tile, a, 0, 0, &full);
    load_box(b_tile, b, 0, 0, &full);
  }
  wait(&full);
  const u64 layout = u64(*row_bytes == 128 ? 1 : *row_bytes == 64 ? 2 : 3) << 62 | u64(8 * *row_bytes / 16) << 32;
  float d[4];
  start_product<1>(d, layout | shared(a_tile) / 16, layout | shared(b_tile) / 16);
  finish_product(d);
  store_rows(out, d);
}

KERNEL dump_box(const void* map, u16* out) {
  __shared__ alignas(1024) u16 tile[8 * 64];
  __shared__ u64 full;
  init(&full, 1);
  if (threadIdx.x == 0) expect(&full, sizeof tile), load_box(tile, map, 0, 0, &full);
  wait(&full);
  out[threadIdx.x] = tile[threadIdx.x];
}
