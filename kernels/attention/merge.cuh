// Joins the parts of a decode row.
#pragma once
#include "attention/split_kv.cuh"

// A row's parts; a padding row has none.
struct RowParts {
  int first, count;

  INLINE RowParts(const Step& step, const Parts& parts, int share_size, int row) {
    if constexpr (BY_ROW) {
      first = row * parts.shares + row;
      count = ceil_div(tiles_of(step, row), share_tiles(parts, tiles_of(step, row)));
      return;
    }
    const int start = tiles_before(step, min(row, step.decodes)), tiles = tiles_of(step, row);
    first = start / share_size + row;
    count = tiles > 0 ? (start + tiles - 1) / share_size + row + 1 - first : 0;
  }
};

// One piece of a head's result. `spread` neighbouring lanes, a power of two, divide its parts among them, and all get
// the piece. The whole warp calls this, for one row.
template <int HEADS, int WIDTH, int IN_FLIGHT>
INLINE uint4 merge_piece(const Parts& parts, RowParts row, int head, int piece, int spread) {
  float peak = NO_PEAK, total = 0.0f, sums[PIECE] = {};
  const auto raise_peak = [&](float to) {
    const float shrink = fast_exp2(peak - to);
    peak = to;
    total *= shrink;
#pragma unroll
    for (float& sum : sums) sum *= shrink;
  };
  for (int first = lane_id() & spread - 1; first < row.count; first += IN_FLIGHT * spread) {
    uint4 pieces[IN_FLIGHT];
    float log_totals[IN_FLIGHT], new_peak = peak;
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const int part = first + i * spread, at = (row.first + part) * HEADS + head;
      pieces[i] = part < row.count ? load_piece(parts.values + i64(at) * WIDTH, piece) : uint4{};
      log_totals[i] = part < row.count ? parts.log_totals[at] : -infinity();
      new_peak = fmaxf(new_peak, log_totals[i]);
    }
    raise_peak(new_peak);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const float weight = fast_exp2(log_totals[i] - peak);
      float values[PIECE];
      unpack(pieces[i], values);
      total += weight;
#pragma unroll
      for (int j = 0; j < PIECE; ++j) sums[j] += weight * values[j];
    }
  }

  float common_peak = peak;
  for (int lanes = 1; lanes < spread; lanes *= 2) {
    common_peak = fmaxf(common_peak, __shfl_xor_sync(ALL_LANES, common_peak, lanes));
  }
  raise_peak(common_peak);
  for (int lanes = 1; lanes < spread; lanes *= 2) {
    total += __shfl_xor_sync(ALL_LANES, total, lanes);
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(ALL_LANES, sum, lanes);
  }
  const float factor = row.count > 0 ? __fdividef(1.0f, total) : 0.0f;
#pragma unroll
  for (float& sum : sums) sum *= factor;
  return pack(sums);
}
