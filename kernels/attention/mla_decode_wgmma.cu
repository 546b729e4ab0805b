// MLA decode on WGMMA, warp-specialised, for so many heads that arithmetic counts as much as memory. It computes what
// `mla_decode.cu` does.
// Constant: HEADS.
//
// A block takes one split (x) for 64 heads (y), a page at a time. One warpgroup computes Q K^T and the softmax, and
// hands P over in shared memory. The other two each compute P V for half of the latent's columns.
#include "attention/kv_cache.cuh"
#include "attention/gemms.cuh"
#include "attention/split_kv.cuh"
#include "common/pdl.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

constexpr int THREADS = 3 * WARPGROUP;
constexpr int STAGES = 2;
constexpr int BLOCK_HEADS = 64;
constexpr int COLUMNS = KV_LORA_RANK / 2;
constexpr int WIDTH = KV_LORA_RANK + QK_ROPE_HEAD_DIM;
constexpr int LOADER = WARPGROUP;
constexpr int HANDED_OVER = 1, TAKEN = 2, SUMMED = 3, QUERIES_LOADED = 4;  // named barriers
static_assert(TILE_TOKENS == PAGE_TOKENS && HEADS % BLOCK_HEADS == 0 && !FP8_KV_CACHE);

struct Shared {
  u8 pages[STAGES][MLA_PAGE_BYTES];
  u8 queries[plane_bytes(WIDTH, BLOCK_HEADS)];
  u8 probs[BLOCK_HEADS * 128];
  float corrections[BLOCK_HEADS];
  float factors[BLOCK_HEADS];  // 1 / row sum, if this page ends a partial result
  int ended_partial;           // the one that this page ends, or -1
  TileBarriers<STAGES> tile_barriers;
  TileCursor ahead;  // the next page to load
};

// Which of the block's heads is this lane's upper or lower row.
INLINE int own_head(int half) { return threadIdx.x % WARPGROUP / 32 * 16 + 8 * half + lane_id() / 4; }

INLINE void load_queries(Shared& shared, const bf16* queries) {
  for (int half = 0; half < 2; ++half) {
    uint4 pieces[WIDTH / RUN];
#pragma unroll
    for (int run = 0; run < WIDTH / RUN; ++run)
      pieces[run] = load_piece(queries + own_head(half) * WIDTH, 4 * run + lane_id() % 4);
#pragma unroll
    for (int run = 0; run < WIDTH / RUN; ++run) {
      const u32 at = piece_offset<WIDTH>(own_head(half), 4 * run + lane_id() % 4);
      *reinterpret_cast<uint4*>(shared.queries + at) = stored_order(pieces[run]);
    }
  }
  fence_proxy_async();
  named_barrier_sync<WARPGROUP>(QUERIES_LOADED);
}

// Zeroes a page's unused tokens: a probability of zero would not hide a NaN that an earlier sequence left.
INLINE void clear_from(u8* page, int first_token) {
#pragma unroll 1
  for (int token = first_token; token < PAGE_TOKENS; ++token) {
    reinterpret_cast<uint2*>(page + piece_offset<KV_LORA_RANK>(token, threadIdx.x / 2))[threadIdx.x % 2] = {};
  }
}

INLINE void qk_and_softmax(Shared& shared, const BatchParams& batch, const SplitKvParams& split_kv, TileCursor tile,
                           const bf16* absorbed, float scale) {
  const int first_head = BLOCK_HEADS * blockIdx.y;
  for (int index = 0, count = tile.tiles_left; index < count;) {
    load_queries(shared, absorbed + (i64(tile.row) * HEADS + first_head) * WIDTH);
    OnlineSoftmax<> softmax;
    const int end = index + __shfl_sync(ALL_LANES, tile.partial_tiles(), 0);
    for (; index < end; ++index) {
      u8* page = shared.pages[index % STAGES];
      const u32 latents = shared_address(page);
      const u32 keys = latents + plane_bytes(KV_LORA_RANK);
      float scores[PAGE_TOKENS / 2];
      shared.tile_barriers.wait(index);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < WIDTH / 16; ++k) {
        const u64 tokens = k < KV_LORA_RANK / 16 ? qk_descriptor<KV_LORA_RANK>(latents, k)
                                                 : qk_descriptor<QK_ROPE_HEAD_DIM>(keys, k - KV_LORA_RANK / 16);
        wgmma_bf16(scores, qk_descriptor<WIDTH>(shared_address(shared.queries), k), tokens, k > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      fence_operands(scores);
      const int last = tile.position - tile.first_token;
      if (last < PAGE_TOKENS - 1) causal_mask(scores, last, last);
      softmax.update(scores, scale);

      named_barrier_sync<THREADS>(TAKEN);
      clear_from(page, last + 1);
#pragma unroll
      for (int i = 0; i < PAGE_TOKENS / 2; i += 2) {
        u8* pair = shared.probs + swizzled(own_head(half_of(i)), i / 4) + lane_id() % 4 * 4;
        *reinterpret_cast<u32*>(pair) = pack(scores[i], scores[i + 1]);
      }
      const bool ended = index + 1 == end;
      const int partial = blockIdx.x + tile.row;
      shared.ended_partial = ended ? partial : -1;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shared.corrections[own_head(half)] = softmax.correction[half];
        if (!ended) continue;
        const float row_sum = warp_sum<4>(softmax.row_sum[half]);
        shared.factors[own_head(half)] = __fdividef(1.0f, row_sum);
        split_kv.lse[partial * HEADS + first_head + own_head(half)] = softmax.row_max[half] + __log2f(row_sum);
      }
      fence_proxy_async();
      named_barrier_arrive<THREADS>(HANDED_OVER);
      tile.advance(batch);
    }
  }
  named_barrier_sync<THREADS>(TAKEN);
}

INLINE void accumulate_pv(Shared& shared, const BatchParams& batch, const SplitKvParams& split_kv, int count,
                          const u8* cache, int warpgroup) {
  TileCursor& ahead = shared.ahead;
  const auto loads = [&] { return threadIdx.x == LOADER && ahead.tiles_left > 0; };
  const auto source = [&] { return cache + i64(ahead.page) * MLA_PAGE_BYTES; };
  const auto load_ahead = [&](int index) {
    if (!loads()) return;
    shared.tile_barriers.of(index).arrive_expect_tx(MLA_PAGE_BYTES);
    tma_load_1d(shared_address(shared.pages[index % STAGES]), source(), MLA_PAGE_BYTES, shared.tile_barriers.of(index));
  };
  // Two stages are too few to hide memory's latency, so the next page is prefetched into L2.
  const auto look_ahead = [&] {
    if (loads()) ahead.advance(batch);
    if (loads()) prefetch_l2(source(), MLA_PAGE_BYTES);
    __syncwarp();
  };
#pragma unroll 1
  for (int index = 0; index < STAGES; ++index) load_ahead(index), look_ahead();

  float sums[COLUMNS / 2] = {};
  named_barrier_arrive<THREADS>(TAKEN);
  for (int index = 0; index < count; ++index) {
    shared.tile_barriers.wait(index);
    named_barrier_sync<THREADS>(HANDED_OVER);
    const float corrections[] = {shared.corrections[own_head(0)], shared.corrections[own_head(1)]};
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) sums[i] *= corrections[half_of(i)];
    const u32 probs = shared_address(shared.probs);
    const u32 values = shared_address(shared.pages[index % STAGES]) + warpgroup * plane_bytes(COLUMNS, 8);
    fence_operands(sums);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < PAGE_TOKENS / 16; ++k) {
      wgmma_bf16<true>(sums, k_major_descriptor(probs + 32 * k), v_descriptor<KV_LORA_RANK>(values, k), true);
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_operands(sums);
    named_barrier_sync<2 * WARPGROUP>(SUMMED);
    load_ahead(index + STAGES);

    if (const int partial = shared.ended_partial; partial >= 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const i64 at = partial * HEADS + BLOCK_HEADS * blockIdx.y + own_head(half);
        store_sums(split_kv.outputs + at * KV_LORA_RANK + warpgroup * COLUMNS, sums, half,
                   shared.factors[own_head(half)]);
      }
#pragma unroll
      for (float& sum : sums) sum = 0.0f;
    }
    __syncwarp();
    named_barrier_arrive<THREADS>(TAKEN);
    look_ahead();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mla_decode_wgmma(BatchParams batch, SplitKvParams split_kv, const bf16* absorbed, const u8* cache, float scale) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  pdl_launch_dependents();
  const TileCursor tile(batch, split_kv, blockIdx.x);
  if (threadIdx.x == LOADER) shared.tile_barriers.init(), shared.ahead = tile;
  __syncthreads();
  pdl_wait();
  const int warpgroup = warp_id() / 4;
  if (warpgroup == 0) {
    warpgroup_reg_dealloc<136>();
    qk_and_softmax(shared, batch, split_kv, tile, absorbed, scale);
  } else {
    warpgroup_reg_alloc<184>();
    accumulate_pv(shared, batch, split_kv, tile.tiles_left, cache, warpgroup - 1);
  }
}
