// Selects each row's TOP_K highest scores exactly, with ties going to the earlier token. A row's list gets those
// tokens' rows of the KV cache in the order of their positions, so that attention always sums in one order. They follow
// its window of RECENT tokens, and each may be an entry for RATIO tokens.
// Constants: TOP_K, RECENT, RATIO. A block takes a row.
#include "attention/batch.cuh"
#include "attention/paged_plane.cuh"
#include "common/pdl.cuh"
#include "common/radix_select.cuh"

// The sum of a value that each warp's lanes share, over the warps before this one.
INLINE int sum_of_earlier_warps(int value) {
  const u32 own = lane_id() == 31 ? value : 0;
  const int sum = block_prefix_sum(own).x - own;
  __syncthreads();
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    indexer_top_k(BatchParams batch, const float* all_scores, int stride, PagedPlane cache, int* lists,
                  int list_stride) {
  pdl_launch_dependents();
  const int row = blockIdx.x;
  const int context = (batch.positions[row] + 1) / RATIO;
  const float* scores = all_scores + i64(row) * stride;
  int* selected = lists + i64(row) * list_stride + min(batch.positions[row] + 1, RECENT);
  const auto cache_row = [&, slot = batch.slots[row]](int token) { return cache.row<RATIO>(slot, token); };
  pdl_wait();
  if (context <= TOP_K) {
    for (int token = threadIdx.x; token < context; token += THREADS) selected[token] = cache_row(token);
    return;
  }

  float threshold = -infinity();
  const auto in_row = [&](auto visit) {
#pragma unroll 4
    for (int token = threadIdx.x; token < context; token += THREADS) visit(scores[token]);
  };
  radix_select(threshold, in_row, [](float) { return 1u; }, [](u32) { return u32(TOP_K); });
  const int ties_wanted = found.y;

  // Each warp takes consecutive tokens: once to count, and once to write. `visit` learns which lanes' scores are above
  // the threshold, and which tie with it.
  const int share = 32 * ceil_div(context, THREADS);
  const int start = warp_id() * share, end = min(start + share, context);
  const auto in_share = [&](auto visit) {
#pragma unroll 4
    for (int first = start; first < end; first += 32) {
      const int token = first + lane_id();
      const u32 key = token < end ? ordered_key(scores[token] + 0.0f) : 0;
      visit(token, __ballot_sync(ALL_LANES, key > ordered_key(threshold)),
            __ballot_sync(ALL_LANES, token < end && key == ordered_key(threshold)));
    }
  };
  int own_above = 0, own_ties = 0;
  in_share([&](int, u32 above, u32 ties) { own_above += __popc(above), own_ties += __popc(ties); });
  int above_before = sum_of_earlier_warps(own_above), ties_before = sum_of_earlier_warps(own_ties);
  in_share([&](int token, u32 above, u32 ties) {
    const u32 own_lane = 1u << lane_id();
    const int tie = ties_before + __popc(ties & own_lane - 1);
    const int place = above_before + __popc(above & own_lane - 1) + min(tie, ties_wanted);
    if (above & own_lane || ties & own_lane && tie < ties_wanted) selected[place] = cache_row(token);
    above_before += __popc(above), ties_before += __popc(ties);
  });
}
