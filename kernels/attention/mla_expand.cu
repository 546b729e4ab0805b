// MLA's up-projection for prefill: the `kv_b_proj` GEMM from pages of latents to every head's k_nope and v.
// Constant: HOPPER.
//
// `entries` lists the pages, as indices into the block tables. `expanded` is [entry, head] pairs of planes, and
// `kv_b_proj` is [head, QK_NOPE_HEAD_DIM + V_HEAD_DIM, KV_LORA_RANK]. A block makes one plane (x) for some of the pages
// (y). Its weights stay in registers, as the MMA's rows, while the tokens stream by. With FP8_KV_CACHE, `cache` is the
// result of `widen_pages.cu` for the same entries.
#include "attention/kv_cache.cuh"
#include "attention/gemms.cuh"
#include "attention/batch.cuh"
#include "common/pdl.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

static_assert(QK_NOPE_HEAD_DIM == V_HEAD_DIM);
constexpr int THREADS = 256;
constexpr int STAGES = 3;
constexpr int TOKENS = HOPPER ? 64 : 32;
constexpr int TILES_A_PAGE = PAGE_TOKENS / TOKENS;
constexpr int TILE_BYTES = plane_bytes(KV_LORA_RANK, TOKENS);

// Transposes an 8 x 8 matrix of 16-bit values, of which each lane holds a pair.
INLINE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mla_expand(BatchParams batch, const int* entries, int pages, const u8* cache, const bf16* kv_b_proj, u8* expanded) {
  extern __shared__ __align__(1024) u8 stages[];
  pdl_launch_dependents();
  const int plane = blockIdx.x;
  const int warp = warp_id();
  const int g = lane_id() / 4, t = lane_id() % 4;
  const int begin = blockIdx.y * pages / gridDim.y * TILES_A_PAGE;
  const int end = (blockIdx.y + 1) * pages / gridDim.y * TILES_A_PAGE;

  // A warp makes two stored pieces. Its rows are in the order that leaves a lane four stored values in a row.
  u32 weights[KV_LORA_RANK / 16][4];
  const auto weight_row = [&](int half) {
    const int stored_pair = warp % 2 * 8 + g / 2 * 2 + half;
    const int pair = stored_pair % 4 * 4 + stored_pair / 4;
    return kv_b_proj + (plane * QK_NOPE_HEAD_DIM + warp / 2 * RUN + 2 * pair + g % 2) * KV_LORA_RANK;
  };
#pragma unroll
  for (int run = 0; run < KV_LORA_RANK / RUN; ++run) {
    set_a_fragments(weights + 2 * run, load_piece(weight_row(0), 4 * run + t), load_piece(weight_row(1), 4 * run + t));
  }

  const auto stage_of = [&](int tile) { return shared_address(stages) + tile % STAGES * TILE_BYTES; };
  const auto page_of = [&](int tile) { return tile < end ? batch.block_tables[entries[tile / TILES_A_PAGE]] : 0; };
  int next_page = page_of(begin);
  const auto load = [&](int tile) {
    const u8* from = cache + i64(next_page) * MLA_PAGE_BYTES + tile % TILES_A_PAGE * TILE_BYTES;
    if (FP8_KV_CACHE) from = cache + i64(tile) * TILE_BYTES;
    next_page = page_of(tile + 1);
    if (tile < end) copy_together<TILE_BYTES, THREADS>(stage_of(tile), from);
    cp_async_commit();
  };
  u32 results[TOKENS / 4];
  const auto store = [&](int tile) {
    u8* to = expanded + (i64(tile / TILES_A_PAGE) * gridDim.x + plane) * plane_bytes(QK_NOPE_HEAD_DIM) +
             piece_offset<QK_NOPE_HEAD_DIM>(tile % TILES_A_PAGE * TOKENS + g, 2 * warp + t / 2) + t % 2 * 8;
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) {
      *reinterpret_cast<uint2*>(to + plane_bytes(QK_NOPE_HEAD_DIM, 8 * i)) = {transposed(results[2 * i]),
                                                                              transposed(results[2 * i + 1])};
    }
  };

  pdl_wait();
#pragma unroll 1
  for (int tile = begin; tile < begin + STAGES - 1; ++tile) load(tile);
  for (int tile = begin; tile < end; ++tile) {
    cp_async_wait<STAGES - 2>();
    if constexpr (HOPPER) fence_proxy_async();
    __syncthreads();
    float sums[TOKENS / 2] = {};
    if constexpr (HOPPER) {
      fence_operands(sums);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < KV_LORA_RANK / 16; ++k)
        wgmma_bf16(sums, weights[k], qk_descriptor<KV_LORA_RANK>(stage_of(tile), k), k > 0);
      wgmma_commit();
    }
    load(tile + STAGES - 1);
    if (tile > begin) store(tile - 1);
    if constexpr (HOPPER) {
      wgmma_wait<0>();
      fence_operands(sums);
    } else {
      gemm_qk<KV_LORA_RANK>(sums, weights, stage_of(tile));
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 4; ++i) results[i] = pack(sums[2 * i], sums[2 * i + 1]);
  }
  if (end > begin) store(end - 1);
}
