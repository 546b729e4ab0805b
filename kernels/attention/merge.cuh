// The split-KV combine: merges a decode row's partial results, each weighted by its LSE.
#pragma once
#include "attention/split_kv.cuh"

// Which partial results are a row's. A padding row has none, and a row of a fold none that start past its own token.
struct RowPartials {
  int first, count, stride;

  // One from each rank of a context-parallel group.
  INLINE RowPartials(const BatchParams& batch, int row, int ranks)
      : first(row * ranks), count(row < batch.decodes && batch.positions[row] >= 0 ? ranks : 0), stride(1) {}

  INLINE RowPartials(const BatchParams& batch, const SplitKvParams& split_kv, int split_size, int row)
      : RowPartials(batch, split_kv, split_size, row, tiles_before(batch, min(row, batch.decodes))) {}

  // `start` is the row's first tile in the line.
  INLINE RowPartials(const BatchParams& batch, const SplitKvParams& split_kv, int split_size, int row, int start)
      : stride(fold_rows(batch)) {
    if constexpr (SPLIT_BY_ROW) {
      first = row * split_kv.splits + row;
      count = ceil_div(tiles_of(batch, row), split_tiles(split_kv, tiles_of(batch, row)));
      return;
    }
    const int tiles = context_tiles(batch, row);
    first = start / split_size * stride + row;
    count = tiles > 0 ? (start + tiles - 1) / split_size + 1 - start / split_size : 0;
  }
};

// A power of two of a warp's lanes divide one piece's partial results among them. Neighbouring lanes still take
// neighbouring pieces, since L1 serves eight lanes one line at a time.
struct Spread {
  int lanes;

  INLINE int stride() const { return 32 >> __popc(lanes - 1); }
  INLINE int rank() const { return lane_id() * lanes / 32; }
  INLINE int piece_of(int thread) const { return thread / 32 * stride() + (thread & stride() - 1); }
};

// One piece of a head's output, which all of its `spread` lanes get. The whole warp calls this, for one row. `sink`
// points to the head's, or is null. With LSE_IN_ROW each result is followed by a piece that starts with its LSE.
template <int HEADS, int WIDTH, int IN_FLIGHT, bool LSE_IN_ROW = false>
INLINE uint4 merge_piece(const SplitKvParams& split_kv, RowPartials row, int head, int piece, Spread spread,
                         const float* sink = nullptr, float* merged_lse = nullptr) {
  float row_max = NO_MAX;
  float row_sum = 0.0f;
  float sums[PIECE] = {};
  const auto raise_max = [&](float to) {
    const float correction = fast_exp2(row_max - to);
    row_max = to;
    row_sum *= correction;
#pragma unroll
    for (float& sum : sums) sum *= correction;
  };
  for (int first = spread.rank(); first < row.count; first += IN_FLIGHT * spread.lanes) {
    uint4 pieces[IN_FLIGHT];
    float lse[IN_FLIGHT];
    float new_max = row_max;
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int partial = first + i * spread.lanes;
      const int at = (row.first + partial * row.stride) * HEADS + head;
      const bf16* result = split_kv.outputs + i64(at) * (WIDTH + (LSE_IN_ROW ? PIECE : 0));
      const float* own_lse = LSE_IN_ROW ? reinterpret_cast<const float*>(result + WIDTH) : split_kv.lse + at;
      pieces[i] = partial < row.count ? load_piece(result, piece) : uint4{};
      lse[i] = partial < row.count ? *own_lse : -infinity();
      new_max = fmaxf(new_max, lse[i]);
    }
    raise_max(new_max);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const float weight = fast_exp2(lse[i] - row_max);
      float values[PIECE];
      unpack(pieces[i], values);
      row_sum += weight;
#pragma unroll
      for (int j = 0; j < PIECE; ++j) sums[j] += weight * values[j];
    }
  }

  float common_max = row_max;
  for (int offset = spread.stride(); offset < 32; offset *= 2) {
    common_max = fmaxf(common_max, __shfl_xor_sync(ALL_LANES, common_max, offset));
  }
  raise_max(common_max);
  for (int offset = spread.stride(); offset < 32; offset *= 2) {
    row_sum += __shfl_xor_sync(ALL_LANES, row_sum, offset);
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, offset);
  }
  if (sink) row_sum += sink_term(*sink, row_max);
  if (merged_lse) *merged_lse = row.count > 0 ? row_max + __log2f(row_sum) : -infinity();
  const float factor = row.count > 0 ? __fdividef(1.0f, row_sum) : 0.0f;
#pragma unroll
  for (float& sum : sums) sum *= factor;
  return pack(sums);
}
