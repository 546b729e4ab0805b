// octavo's own wrappers of tcgen05, rightly and wrongly used.
#include "attention/gemms.cuh"
#include "common/tma.cuh"
#include "common/tmem_operands.cuh"

KERNEL descriptors(u64* words) {
  words[0] = smem_descriptor(0x1002'a400);
  words[1] = instruction_descriptor(128, 256, true);
  words[2] = instruction_descriptor(64, 192, false);
  words[3] = tmem_address(112, 448);
}

KERNEL attention_descriptors(u64* words) {
  words[0] = tmem_operand_instruction(128, true);
  words[1] = from_wgmma_descriptor(v_descriptor<128>(0, 5));
  words[2] = from_wgmma_descriptor(qk_descriptor<128>(0, 5));
  words[3] = piece_offset<128>(9, 77 / 8) / 2 + 77 % 8;
  words[4] = tmem_operand_instruction(64, false, 64);
  words[5] = tmem_operand_instruction(256, true, 64);
}

KERNEL latent_descriptors(u64* words) {
  words[0] = from_wgmma_descriptor(qk_descriptor<512>(0, 31));
  words[1] = from_wgmma_descriptor(qk_descriptor<64>(0, 3));
  words[2] = from_wgmma_descriptor(v_descriptor<512>(plane_bytes(256, 8), 3));
}

// Each register holds 100 times its thread plus its number. They come back in the layout of a load.
KERNEL stored(u32* out) {
  __shared__ u32 start;
  tmem_alloc(shared(&start));
  __syncwarp();
  u32 a[8][4];
  for (int i = 0; i < 32; ++i) a[i / 4][i % 4] = 100 * threadIdx.x + i;
  tmem_store_fragments(start, a);
  float d[1][16];
  tmem_load(start, d[0]);
  tmem_wait(d);
  for (int i = 0; i < 16; ++i) {
    out[(threadIdx.x / 4 + i / 2 % 2 * 8) * 32 + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2] = __float_as_uint(d[0][i]);
  }
  tmem_dealloc(start);
}

// Follows the writing of the operands.
INLINE void prepare_product(u32& start, Mbarrier done) {
  if (threadIdx.x < 32) tmem_alloc(shared(&start));
  if (threadIdx.x == 0) done.init(1);
  fence_proxy_async();
  __syncthreads();
  tcgen05_fence_after_sync();
}

// The values of `mistake`.
enum { NONE, NO_FENCE_AFTER, NO_FENCE_BEFORE, NO_COMMIT, EARLY_REFILL, WRONG_LANES, NO_FREE };

// d[r][n] = (8 (r % 16) + n % 8) << r / 16.
KERNEL multiply(float* out, const int* mistake) {
  __shared__ __align__(1024) bf16 a[128][64], b[32][64];
  __shared__ u64 barriers[1];
  __shared__ u32 start;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, row = threadIdx.x;
  const Mbarrier done{shared(barriers)};
  for (int k = 0; k < 16; ++k) {
    const int column = (k / 8 ^ row % 8) * 8 + k % 8;
    a[row][column] = to_bf16(k == row % 16 ? 1 << row / 16 : 0);
    if (row < 32) b[row][column] = to_bf16(8 * k + row % 8);
  }
  prepare_product(start, done);
  if (row == 0) {
    tcgen05_mma<128, 32, false>(start, smem_descriptor(shared(a)), smem_descriptor(shared(b)), false);
    *mistake == NO_COMMIT ? done.arrive() : tcgen05_commit(done);
  }
  if (*mistake == EARLY_REFILL) __syncthreads(), a[row][row % 8 * 8] = 1;
  done.wait(0);
  if (*mistake != NO_FENCE_AFTER) tcgen05_fence_after_sync();
  for (int half = 0; half < 2; ++half) {
    float d[1][16];
    tmem_load(start + tmem_address((*mistake == WRONG_LANES ? 0 : 32 * warp) + 16 * half, 0), d[0]);
    tmem_wait(d);
    for (int i = 0; i < 16; ++i) {
      out[(32 * warp + 16 * half + lane / 4 + i / 2 % 2 * 8) * 32 + i / 4 * 8 + lane % 4 * 2 + i % 2] = d[0][i];
    }
  }
  if (*mistake != NO_FENCE_BEFORE) tcgen05_fence_before_sync();
  __syncthreads();
  tcgen05_fence_after_sync();
  if (warp == 0 && *mistake != NO_FREE) tmem_dealloc(start);
}

// Where a value of a swizzled tile lies. The figures are CUTLASS's, for `UMMA::Layout_K_SW128_Atom`.
constexpr int swizzled(int row, int k) { return 64 * row + (k / 8 ^ row % 8) * 8 + k % 8; }
static_assert(swizzled(1, 0) == 72 && swizzled(5, 9) == 353 && swizzled(9, 15) == 583 && swizzled(127, 63) == 8135);

// d[r][n] = 100 r + n, from the second 16 of k. Each thread gives the registers of 16 lanes of its warp.
KERNEL registers(float* out, const int* m, int first_lane) {
  __shared__ __align__(1024) bf16 a[128 * 64], b[32 * 64];
  __shared__ u64 barriers[1];
  __shared__ u32 start;
  const int warp = threadIdx.x / 32, row = threadIdx.x;
  const Mbarrier done{shared(barriers)};
  for (int k = 16; k < 32; ++k) {
    a[swizzled(row, k)] = to_bf16(k == 17 ? row : k == 30);
    if (row < 32) b[swizzled(row, k)] = to_bf16(k == 17 ? 100 : row);
  }
  prepare_product(start, done);
  if (row == 0) {
    const u64 a_tile = smem_descriptor(shared(a) + 32), b_tile = smem_descriptor(shared(b) + 32);
    *m == 64 ? tcgen05_mma<64, 32, false>(start + tmem_address(first_lane, 0), a_tile, b_tile, false)
             : tcgen05_mma<128, 32, false>(start, a_tile, b_tile, false);
    tcgen05_commit(done);
  }
  done.wait(0);
  tcgen05_fence_after_sync();
  float d[1][16];
  tmem_load(start + tmem_address(32 * warp + first_lane, 0), d[0]);
  tmem_wait(d);
  for (int i = 0; i < 16; ++i) out[16 * row + i] = d[0][i];
  tcgen05_fence_before_sync();
  __syncthreads();
  tcgen05_fence_after_sync();
  if (warp == 0) tmem_dealloc(start);
}

// `a` comes from tensor memory, where column 9's lower half holds its lane and column 14's upper half twice that. Row 0
// of b picks k = 18, and row 1 k = 29. Each lane gives its two sums.
KERNEL from_tensor_memory(float2* out, int m) {
  __shared__ __align__(1024) bf16 b[32 * 64];
  __shared__ u64 barriers[1];
  __shared__ u32 start;
  const int warp = threadIdx.x / 32, row = threadIdx.x;
  const Mbarrier done{shared(barriers)};
  for (int k = 16; row < 32 && k < 32; ++k) b[swizzled(row, k)] = to_bf16(k == (row == 0 ? 18 : 29));
  prepare_product(start, done);
  for (int first = 32 * warp; first < 32 * warp + 32; first += 16) {
    u32 a[2][4];
    for (int i = 0; i < 8; ++i) {
      const int lane = first + row % 32 / 4 + i % 2 * 8, column = i / 2 * 4 + row % 4;
      a[i / 4][i % 4] = pack(column == 9 ? lane : 0, column == 14 ? 2 * lane : 0);
    }
    tmem_store_fragments(start + tmem_address(first, 32), a);
  }
  tcgen05_fence_before_sync();
  __syncthreads();
  tcgen05_fence_after_sync();
  if (row == 0) {
    const u32 a = start + 32 + TMEM_STEP_COLUMNS;
    const u64 b_tile = smem_descriptor(shared(b) + 32);
    m == 64 ? tcgen05_mma_from_tmem<32, false, 64>(start, a, b_tile, false)
            : tcgen05_mma_from_tmem<32, false>(start, a, b_tile, false);
    tcgen05_commit(done);
  }
  done.wait(0);
  tcgen05_fence_after_sync();
  for (int first = 32 * warp; first < 32 * warp + 32; first += 16) {
    float d[16];
    read_tmem(d, start + tmem_address(first, 0));
    for (int r = 0; row % 4 == 0 && r < 2; ++r) out[first + row % 32 / 4 + 8 * r] = {d[2 * r], d[2 * r + 1]};
  }
  tcgen05_fence_before_sync();
  __syncthreads();
  tcgen05_fence_after_sync();
  if (warp == 0) tmem_dealloc(start);
}
