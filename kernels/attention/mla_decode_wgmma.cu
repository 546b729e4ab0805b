// `decode_latent` on WGMMA, for so many heads that arithmetic counts as much as memory. Constant: HEADS.
//
// A block takes one share (x) for 64 heads (y), a page at a time. One warpgroup turns scores into weights, which it
// hands over in shared memory. The other two each sum half of the latent's columns.
#include "attention/kv_cache.cuh"
#include "attention/gemms.cuh"
#include "attention/split_kv.cuh"
#include "common/pdl.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

constexpr int THREADS = 3 * WARPGROUP, STAGES = 2, BLOCK_HEADS = 64, COLUMNS = LATENT / 2, WIDTH = LATENT + ROTARY;
constexpr int LOADER = WARPGROUP;
constexpr int HANDED_OVER = 1, TAKEN = 2, SUMMED = 3, QUERIES_LOADED = 4;  // barriers
static_assert(TILE_TOKENS == PAGE_TOKENS && HEADS % BLOCK_HEADS == 0 && !FP8_CACHE);

struct Shared {
  u8 pages[STAGES][LATENT_PAGE_BYTES];
  u8 queries[plane_bytes(WIDTH, BLOCK_HEADS)];
  u8 weights[BLOCK_HEADS * 128];
  float shrinks[BLOCK_HEADS];
  float factors[BLOCK_HEADS];  // of the part that this page ends
  int ended_part;              // or -1
  Landings<STAGES> landings;
  Cursor ahead;  // the loading thread's
};

// Among the block's.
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
  publish_shared();
  sync_threads<WARPGROUP>(QUERIES_LOADED);
}

// A weight of zero would not hide a NaN that an earlier sequence left.
INLINE void clear_from(u8* page, int first_token) {
#pragma unroll 1
  for (int token = first_token; token < PAGE_TOKENS; ++token) {
    reinterpret_cast<uint2*>(page + piece_offset<LATENT>(token, threadIdx.x / 2))[threadIdx.x % 2] = {};
  }
}

INLINE void weigh_pages(Shared& shared, const Step& step, const Parts& parts, Cursor tile, const bf16* absorbed,
                        float scale) {
  const int first_head = BLOCK_HEADS * blockIdx.y;
  for (int index = 0, count = tile.tiles_left; index < count;) {
    load_queries(shared, absorbed + (i64(tile.row) * HEADS + first_head) * WIDTH);
    Softmax<> softmax;
    const int end = index + __shfl_sync(ALL_LANES, tile.part_tiles(), 0);
    for (; index < end; ++index) {
      u8* page = shared.pages[index % STAGES];
      const u32 latents = shared_address(page), keys = latents + plane_bytes(LATENT);
      float scores[PAGE_TOKENS / 2];
      shared.landings.wait(index);
      begin_products();
#pragma unroll
      for (int k = 0; k < WIDTH / 16; ++k) {
        const u64 tokens =
            k < LATENT / 16 ? across_width<LATENT>(latents, k) : across_width<ROTARY>(keys, k - LATENT / 16);
        wgmma_bf16(scores, across_width<WIDTH>(shared_address(shared.queries), k), tokens, k > 0);
      }
      commit_products();
      wait_for_products<0>();
      pin(scores);
      const int last = tile.position - tile.first_token;
      if (last < PAGE_TOKENS - 1) mask(scores, last, last);
      softmax.weigh(scores, scale);

      sync_threads<THREADS>(TAKEN);
      clear_from(page, last + 1);
#pragma unroll
      for (int i = 0; i < PAGE_TOKENS / 2; i += 2) {
        u8* pair = shared.weights + swizzled(own_head(half_of(i)), i / 4) + lane_id() % 4 * 4;
        *reinterpret_cast<u32*>(pair) = pack(scores[i], scores[i + 1]);
      }
      const bool ended = index + 1 == end;
      const int part = blockIdx.x + tile.row;
      shared.ended_part = ended ? part : -1;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        shared.shrinks[own_head(half)] = softmax.shrink[half];
        if (!ended) continue;
        const float total = warp_sum<4>(softmax.total[half]);
        shared.factors[own_head(half)] = __fdividef(1.0f, total);
        parts.log_totals[part * HEADS + first_head + own_head(half)] = softmax.peak[half] + __log2f(total);
      }
      publish_shared();
      signal_threads<THREADS>(HANDED_OVER);
      tile.advance(step);
    }
  }
  sync_threads<THREADS>(TAKEN);
}

INLINE void sum_pages(Shared& shared, const Step& step, const Parts& parts, int count, const u8* cache, int group) {
  Cursor& ahead = shared.ahead;
  const auto loads = [&] { return threadIdx.x == LOADER && ahead.tiles_left > 0; };
  const auto source = [&] { return cache + i64(ahead.page) * LATENT_PAGE_BYTES; };
  const auto load_ahead = [&](int index) {
    if (!loads()) return;
    shared.landings.of(index).arrive_expecting(LATENT_PAGE_BYTES);
    load_bytes(shared_address(shared.pages[index % STAGES]), source(), LATENT_PAGE_BYTES, shared.landings.of(index));
  };
  // Two stages are too few to hide the way from memory, so the page goes to L2 first.
  const auto look_ahead = [&] {
    if (loads()) ahead.advance(step);
    if (loads()) prefetch_l2(source(), LATENT_PAGE_BYTES);
    __syncwarp();
  };
#pragma unroll 1
  for (int index = 0; index < STAGES; ++index) load_ahead(index), look_ahead();

  float sums[COLUMNS / 2] = {};
  signal_threads<THREADS>(TAKEN);
  for (int index = 0; index < count; ++index) {
    shared.landings.wait(index);
    sync_threads<THREADS>(HANDED_OVER);
    const float shrinks[] = {shared.shrinks[own_head(0)], shared.shrinks[own_head(1)]};
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) sums[i] *= shrinks[half_of(i)];
    const u32 weights = shared_address(shared.weights);
    const u32 values = shared_address(shared.pages[index % STAGES]) + group * plane_bytes(COLUMNS, 8);
    pin(sums);
    begin_products();
#pragma unroll
    for (int k = 0; k < PAGE_TOKENS / 16; ++k) {
      wgmma_bf16<true>(sums, k_major(weights + 32 * k), across_tokens<LATENT>(values, k), true);
    }
    commit_products();
    wait_for_products<0>();
    pin(sums);
    sync_threads<2 * WARPGROUP>(SUMMED);
    load_ahead(index + STAGES);

    if (const int part = shared.ended_part; part >= 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const i64 at = part * HEADS + BLOCK_HEADS * blockIdx.y + own_head(half);
        store_sums(parts.values + at * LATENT + group * COLUMNS, sums, half, shared.factors[own_head(half)]);
      }
#pragma unroll
      for (float& sum : sums) sum = 0.0f;
    }
    __syncwarp();
    signal_threads<THREADS>(TAKEN);
    look_ahead();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mla_decode_wgmma(Step step, Parts parts, const bf16* absorbed, const u8* cache, float scale) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  pdl_launch_dependents();
  const Cursor tile(step, parts, blockIdx.x);
  if (threadIdx.x == LOADER) shared.landings.init(), shared.ahead = tile;
  __syncthreads();
  pdl_wait();
  const int group = warp_id() / 4;
  if (group == 0) {
    shrink_registers<136>();
    weigh_pages(shared, step, parts, tile, absorbed, scale);
  } else {
    grow_registers<184>();
    sum_pages(shared, step, parts, tile.tiles_left, cache, group - 1);
  }
}
