// Selects each row's TOP_K highest scores exactly, with ties going to the earlier token. A row's list gets those
// tokens' rows of the KV cache in the order of their positions, so that attention always sums in one order. They follow
// its window of RECENT tokens, and each may be an entry for RATIO tokens.
// Constants: TOP_K, RECENT, RATIO; THREADS, of a block, which takes a row; PLACES.
//
// A radix select reads the row only until the tokens that can still win fit a *shortlist* of PLACES, which one digit
// mostly achieves. One more pass makes that list, and the other digits are found in registers.
#include "attention/batch.cuh"
#include "attention/paged_plane.cuh"
#include "common/pdl.cuh"
#include "common/prefix_sum.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int DIGIT_BITS = 12;
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int OWN_BINS = BINS / THREADS;
constexpr int OWN_PLACES = PLACES / THREADS;
// A block that took all of an SM's registers could not start under PDL. Smaller cards have no room for 2,048 threads.
constexpr int BLOCKS_PER_SM = __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200 ? 2 : 1;
static_assert(OWN_BINS % 4 == 0 && PLACES % THREADS == 0 && TOP_K <= PLACES && PLACES < 1 << 16);

__shared__ uint4 bins[BINS / 4];
__shared__ int4 found;  // a bin, and what `missing` and `inside` become
extern __shared__ __align__(16) int shortlist[];

// The range of scores that holds the lowest winner. All above it win, and the best `missing` of the `inside` in it.
struct Bracket {
  int inside;
  int missing = TOP_K;
  u32 low = 0;
  int unknown_bits = 32;

  INLINE u32 span() const { return u32((1ull << unknown_bits) - 1); }
  INLINE bool fits_shortlist() const { return TOP_K - missing + inside <= PLACES; }

  // Whether the winners inside are simply the earliest.
  INLINE bool is_settled() const { return unknown_bits == 0 || inside == missing; }

  // Finds the next digit, from a histogram.
  template <class ForEachScore>
  INLINE void narrow(ForEachScore for_each_score) {
    const int shift = max(unknown_bits - DIGIT_BITS, 0);
#pragma unroll
    for (int i = 0; i < OWN_BINS / 4; ++i) bins[i * THREADS + threadIdx.x] = {};
    __syncthreads();
    for_each_score([&](u32 score) {
      if (score - low <= span()) atomicAdd(reinterpret_cast<u32*>(bins) + (score - low >> shift), 1u);
    });
    __syncthreads();

    const int first_bin = BINS - OWN_BINS * (threadIdx.x + 1);
    int counts[OWN_BINS], own = 0;
#pragma unroll
    for (int i = 0; i < OWN_BINS; i += 4) {
      const uint4 four = bins[(first_bin + i) / 4];
      counts[i] = four.x, counts[i + 1] = four.y, counts[i + 2] = four.z, counts[i + 3] = four.w;
      own += four.x + four.y + four.z + four.w;
    }
    int wanted = missing - (block_prefix_sum<WARPS>(own).x - own);
    if (0 < wanted && wanted <= own) {
#pragma unroll
      for (int i = OWN_BINS - 1; i >= 0; wanted -= counts[i--]) {
        if (0 < wanted && wanted <= counts[i]) found = {first_bin + i, wanted, counts[i]};
      }
    }
    __syncthreads();
    low += u32(found.x) << shift, missing = found.y, inside = found.z;
    unknown_bits = shift;
  }
};

struct Row {
  const u32* scores;
  int context;

  template <class Visit>
  INLINE void operator()(Visit visit) const {
    constexpr int LOADS = 4;
    const int fours = context / 4;
#pragma unroll 1
    for (int first = threadIdx.x; first < fours; first += LOADS * THREADS) {
      const uint4* from = reinterpret_cast<const uint4*>(scores) + first;
      uint4 loaded[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) loaded[i] = load_or_zero(from + i * THREADS, first + i * THREADS < fours);
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        if (first + i * THREADS < fours) visit(loaded[i].x), visit(loaded[i].y), visit(loaded[i].z), visit(loaded[i].w);
      }
    }
    if (threadIdx.x < context % 4) visit(scores[4 * fours + threadIdx.x]);
  }

  // A bit for each of the 32 tokens from `first` whose score passes. A warp's lanes take consecutive tokens, all of
  // which it reads if the context has any of them.
  template <class Test>
  INLINE u32 passing(int first, Test test) const {
    const int warp_first = first - 32 * lane_id();
    if (warp_first >= context) return 0;
    constexpr int LOADS = 16;
    u32 bits = 0;
#pragma unroll 1
    for (int first_lane = 0; first_lane < 32; first_lane += LOADS) {
      const u32* from = scores + warp_first + 32 * first_lane + lane_id();
      u32 loaded[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) loaded[i] = from[32 * i];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const u32 votes = __ballot_sync(ALL_LANES, test(loaded[i]));
        if (lane_id() - first_lane == i) bits = votes;
      }
    }
    return context - first >= 32 ? bits : bits & (1u << max(context - first, 0)) - 1;
  }
};

// The sum of `value` over the threads before this one, and `total`, which then grows by the sum over all.
INLINE int take_places(int value, int& total) {
  const uint2 sums = block_prefix_sum<WARPS>(value);
  __syncthreads();
  const int before = total + sums.x - value;
  total += sums.y;
  return before;
}

// Lists the tokens in and above the bracket, in order, and gives their number. If they are too many, the bracket is a
// single score, and the ties that lose are left out.
INLINE int make_shortlist(const Row& row, const Bracket& bracket) {
  int listed = 0, ties = 0;
#pragma unroll 1
  for (int start = 0; start < row.context; start += 32 * THREADS) {
    const int first = start + 32 * threadIdx.x;
    u32 kept = row.passing(first, [&](u32 score) { return score >= bracket.low; });
    if (!bracket.fits_shortlist()) {
      u32 losers = row.passing(first, [&](u32 score) { return score == bracket.low; });
      for (int tie = take_places(__popc(losers), ties); losers && tie < bracket.missing; ++tie) losers &= losers - 1;
      kept &= ~losers;
    }
    for (int place = take_places(__popc(kept), listed); kept; kept &= kept - 1)
      shortlist[place++] = first + __ffs(kept) - 1;
  }
  __syncthreads();
  return listed;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    indexer_top_k(BatchParams batch, const u32* all_scores, int stride, PagedPlane cache, int* lists, int list_stride) {
  pdl_launch_dependents();
  const int tokens = batch.positions[blockIdx.x] + 1;
  const Row row{all_scores + i64(blockIdx.x) * stride, tokens / RATIO};
  int* selected = lists + i64(blockIdx.x) * list_stride + min(tokens, RECENT);
  const auto cache_row = [&, slot = batch.slots[blockIdx.x]](int token) { return cache.row<RATIO>(slot, token); };
  pdl_wait();
  if (row.context <= TOP_K) {
    for (int token = threadIdx.x; token < row.context; token += THREADS) selected[token] = cache_row(token);
    return;
  }

  Bracket bracket{row.context};
  const bool lists_all = bracket.fits_shortlist();
  int listed = row.context;
  if (!lists_all) {
    bracket.narrow(row);  // apart from the loop, so that the compiler sees that every score is inside
    while (!bracket.fits_shortlist() && !bracket.is_settled()) bracket.narrow(row);
    listed = make_shortlist(row, bracket);
  }

  const int first_place = OWN_PLACES * threadIdx.x;
  const auto token_at = [&](int i) {
    const int place = min(first_place + i, listed - 1);
    return lists_all ? place : shortlist[place];
  };
  u32 scores[OWN_PLACES];
#pragma unroll
  for (int i = 0; i < OWN_PLACES; ++i) scores[i] = row.scores[token_at(i)];
  const auto in_shortlist = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < OWN_PLACES; ++i) {
      if (first_place + i < listed) visit(i);
    }
  };
  while (!bracket.is_settled()) bracket.narrow([&](auto visit) { in_shortlist([&](int i) { visit(scores[i]); }); });

  int cache_rows[OWN_PLACES];
#pragma unroll
  for (int i = 0; i < OWN_PLACES; ++i) cache_rows[i] = cache_row(token_at(i));
  // One sum counts both the tokens above the bracket, in its upper half, and those inside.
  const u32 high = bracket.low + bracket.span();
  const auto count = [&](int i) { return scores[i] > high ? 1u << 16 : u32(scores[i] >= bracket.low); };
  u32 own = 0;
  in_shortlist([&](int i) { own += count(i); });
  u32 before = block_prefix_sum<WARPS>(own).x - own;
  in_shortlist([&](int i) {
    const int above = before >> 16, inside = before & 0xffff;
    if (scores[i] > high || scores[i] >= bracket.low && inside < bracket.missing)
      selected[above + min(inside, bracket.missing)] = cache_rows[i];
    before += count(i);
  });
}
