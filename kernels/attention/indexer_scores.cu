// The indexer's scores on `mma.sync`, for cards without WGMMA. Constants: those of `indexer_scores.cuh`.
//
// A warp keeps one row's queries in registers and takes one split of its context, 16 keys to an MMA. Neighbouring warps
// take neighbouring rows, so that in a prompt they find each other's keys in L1.
#include "attention/indexer_scores.cuh"
#include "common/mma.cuh"

constexpr int WARPS = 4;
constexpr int TILE_TOKENS = 16;
static_assert(PAGE_KEYS % TILE_TOKENS == 0);
constexpr int MIN_TILES = 4;  // with fewer, a warp would read more queries than keys

// Eight heads, as B fragments in the keys' stored order.
struct EightHeads : HeadQuery {
  float2 weights;  // of the two heads whose dot products this lane gets

  INLINE void add_scores(const u32 (&keys)[2 * RUNS][4], float& upper, float& lower) const {
    float dots[4] = {};
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      mma_bf16(dots, keys[2 * run], pieces[run].x, pieces[run].y);
      mma_bf16(dots, keys[2 * run + 1], pieces[run].z, pieces[run].w);
    }
    upper = fmaf(weights.y, fmaxf(dots[1], 0.0f), fmaf(weights.x, fmaxf(dots[0], 0.0f), upper));
    lower = fmaf(weights.y, fmaxf(dots[3], 0.0f), fmaf(weights.x, fmaxf(dots[2], 0.0f), lower));
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    indexer_scores(BatchParams batch, StridedRows queries, StridedRows head_weights, const u8* cache,
                   PagedPlane keys_at, u32* scores, int stride, int splits) {
  pdl_launch_dependents();
  const int warp = blockIdx.x * WARPS + warp_id();
  const int row = warp % batch.decodes;
  const int context = context_of(batch, row);
  const int split_tokens = TILE_TOKENS * max(ceil_div(context, TILE_TOKENS * splits), MIN_TILES);
  const int start = warp / batch.decodes * split_tokens;
  const int end = min(start + split_tokens, context);
  pdl_wait();
  if (context <= TOP_K || start >= end) return;

  EightHeads heads[HEADS / 8];
#pragma unroll
  for (int i = 0; i < HEADS / 8; ++i) {
    heads[i].load(queries[row] + (8 * i + lane_id() / 4) * INDEX_HEAD_DIM);
    heads[i].prepare(batch, row);
    heads[i].weights = unpack(reinterpret_cast<const bf16x2*>(head_weights[row] + 8 * i)[lane_id() % 4]);
  }
  const int slot = batch.slots[row];
  const int g = lane_id() / 4, t = lane_id() % 4;
#pragma unroll 1
  for (int first = start; first < end; first += TILE_TOKENS) {
    const u8* page = cache + i64(keys_at.start(slot, first * RATIO)) * KIB;
    const auto piece = [&](int token, int run) {
      return *reinterpret_cast<const uint4*>(page + piece_offset<INDEX_HEAD_DIM>(token % PAGE_KEYS, 4 * run + t));
    };
    u32 keys[2 * RUNS][4];
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      set_a_fragments(keys + 2 * run, piece(first + g, run), piece(first + g + 8, run));
    float upper = 0.0f, lower = 0.0f;
#pragma unroll
    for (const EightHeads& eight : heads) eight.add_scores(keys, upper, lower);
    upper = warp_sum<4>(upper), lower = warp_sum<4>(lower);
    const int token = first + g + 8 * t;
    if (t < 2 && token < end) scores[i64(row) * stride + token] = stored_score(t == 0 ? upper : lower);
  }
}
