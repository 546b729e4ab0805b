// octavo's own wrappers of the block-scaled MMAs, on operands that the host has laid out.
#include "common/block_scaled.cuh"
#include "common/tma.cuh"

KERNEL descriptors(u64* words) {
  words[0] = block_scaled_descriptor(BlockScaled::E4M3_E4M3_UE8M0, 128, 0);
  words[1] = block_scaled_descriptor(BlockScaled::E4M3_E2M1_UE8M0, 256, 3);
  words[2] = block_scaled_descriptor(BlockScaled::E2M1_E2M1_UE4M3, 256, 0);
  words[3] = narrow_smem_descriptor(0x2a400);
  words[4] = factor_tile_descriptor(0x2a400);
}

// Two factor tiles whose words are their rows' numbers: as written, and as each warp then finds them in tensor memory.
KERNEL factors(u32* written, u32* copied, bool fences) {
  __shared__ uint4 tiles[2][32];
  __shared__ u64 barriers[1];
  __shared__ u32 start;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Mbarrier done{shared(barriers)};
  if (warp < 2) write_factor_tile(tiles[warp], [&](u32 row) { return 128 * warp + row; });
  if (warp == 0) tmem_alloc(shared(&start));
  if (fences) fence_proxy_async();
  init(barriers, 1);
  tcgen05_fence_after_sync();
  if (threadIdx.x == 0) {
    for (int i = 0; i < 2; ++i) tcgen05_copy_factor_tile(start + i * FACTOR_TILE_COLUMNS, shared(tiles[i]));
    tcgen05_commit(done);
  }
  for (int i = threadIdx.x; i < 256; i += 128) written[i] = reinterpret_cast<u32*>(tiles)[i];
  done.wait(0);
  tcgen05_fence_after_sync();
  for (int first = 32 * warp; first < 32 * warp + 32; first += 16) {
    float d[1][16];
    tmem_load(start + tmem_address(first, 0), d[0]);
    tmem_wait(d);
    for (int i = 0; i < 4; ++i)
      copied[(first + lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = __float_as_uint(d[0][i]);
  }
  tcgen05_fence_before_sync();
  __syncthreads();
  tcgen05_fence_after_sync();
  if (warp == 0) tmem_dealloc(start);
}

// The first row of one MMA, over the second 32 bytes of k. Each byte of `a` is `a_byte`, and b's 256 rows come by TMA.
// `factors` has a's tile and then b's two.
template <BlockScaled TYPES>
INLINE void multiply(float* out, const void* b_map, int b_bytes, u8 a_byte, const uint4* factors) {
  __shared__ __align__(1024) u8 a[128 * 64], b[256 * 128];
  __shared__ uint4 tiles[3][32];
  __shared__ u64 barriers[2];
  __shared__ u32 start;
  const int lane = threadIdx.x;
  for (int i = lane; i < sizeof(a); i += 32) a[i] = a_byte;
  for (int i = 0; i < 3; ++i) tiles[i][lane] = factors[32 * i + lane];
  tmem_alloc(shared(&start));
  fence_proxy_async();
  init(barriers, 1), init(barriers + 1, 1);
  if (lane == 0) {
    expect(barriers, b_bytes), load_box(b, b_map, 0, 0, barriers), wait(barriers);
    tcgen05_fence_after_sync();
    for (int i = 0; i < 3; ++i) tcgen05_copy_factor_tile(start + 256 + 4 * i, shared(tiles[i]));
    constexpr bool IS_NVFP4 = TYPES == BlockScaled::E2M1_E2M1_UE4M3;
    const u64 b_tile = IS_NVFP4 ? narrow_smem_descriptor(shared(b) + 32) : smem_descriptor(shared(b) + 32);
    tcgen05_mma_block_scaled<TYPES, 256>(start, narrow_smem_descriptor(shared(a)), b_tile, start + 256, start + 260,
                                         IS_NVFP4 ? 0 : 1, false);
    tcgen05_commit({shared(barriers + 1)});
  }
  __syncwarp();
  wait(barriers + 1);
  tcgen05_fence_after_sync();
  for (int first = 0; first < 256; first += 32) {
    float d[1][16];
    tmem_load(start + first, d[0]);
    tmem_wait(d);
    for (int i = 0; lane < 4 && i < 8; ++i) out[first + i / 2 * 8 + 2 * lane + i % 2] = d[0][i / 2 * 4 + i % 2];
  }
  tmem_dealloc(start);
}

// `a` is all ones.
KERNEL multiply_mxfp4(float* out, const void* b_map, const uint4* factors, int b_bytes) {
  multiply<BlockScaled::E4M3_E2M1_UE8M0>(out, b_map, b_bytes, 0x38, factors);
}

KERNEL multiply_nvfp4(float* out, const void* b_map, const uint4* factors, int b_bytes) {
  multiply<BlockScaled::E2M1_E2M1_UE4M3>(out, b_map, b_bytes, 0x22, factors);
}
