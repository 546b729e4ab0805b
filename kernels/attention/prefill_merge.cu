// Combines the parts of a prefill's split query tiles, in order. `ops/attention/schedule.rs` says when tiles are split.
// Constants: HEADS, HEAD_DIM, SINKS.
//
// A head's state in `carried` is laid out as `AttentionState` stores it: a pair of sums for each lane of a quad, for
// each eight columns; then each lane's maximum and its share of the total. A thread takes what one lane held of one
// run, which is one piece of the output. Blocks along x share a tile (y).
#include "attention/batch.cuh"
#include "attention/softmax.cuh"
#include "common/pdl.cuh"

constexpr int PAIRS = HEAD_DIM / 2;
constexpr int PIECES = HEAD_DIM / PIECE;

struct SplitTile {
  int first_row, tokens;
  int parts_at, parts;  // the first part's row of `carried`; the others follow it
  int leaves_at;        // the row of `carried` for the combined state, or -1 to write the output
};

extern "C" __global__ void prefill_merge(const SplitTile* split_tiles, float2* carried, StridedRows output,
                                         float value_scale, const float* sinks) {
  pdl_launch_dependents();
  const SplitTile tile = split_tiles[blockIdx.y];
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int piece = thread % PIECES;
  const int head = thread / PIECES % HEADS;
  const bool real = thread / PIECES / HEADS < tile.tokens;
  const int token = min(thread / PIECES / HEADS, tile.tokens - 1);
  const auto state = [&](int row) { return carried + (i64(row + token) * HEADS + head) * (PAIRS + 4) + piece % 4; };
  const int first_pair = piece / 4 * 16;
  pdl_wait();

  float row_max = NO_MAX;
  float row_sum = 0.0f;
  float sums[PIECE] = {};
#pragma unroll 4
  for (int part = 0; part < tile.parts; ++part) {
    const float2* from = state(tile.parts_at + part * tile.tokens);
    const auto [part_max, part_sum] = from[PAIRS];
    const float new_max = fmaxf(row_max, part_max);
    const float correction = fast_exp2(row_max - new_max);
    const float weight = fast_exp2(part_max - new_max);
    row_max = new_max;
    row_sum = row_sum * correction + weight * part_sum;
#pragma unroll
    for (int i = 0; i < PIECE; i += 2) {
      const float2 pair = from[first_pair + 2 * i];
      sums[i] = sums[i] * correction + weight * pair.x;
      sums[i + 1] = sums[i + 1] * correction + weight * pair.y;
    }
  }

  float total = warp_sum<4>(row_sum);
  if (SINKS) total += sink_term(sinks[head], row_max);
  const float factor = __fdividef(value_scale, total);
  if (!real) return;
  if (tile.leaves_at < 0) {
#pragma unroll
    for (float& sum : sums) sum *= factor;
    store_piece(output[tile.first_row + token] + head * HEAD_DIM, piece, pack(sums));
  } else {
    float2* to = state(tile.leaves_at);
#pragma unroll
    for (int i = 0; i < PIECE; i += 2) to[first_pair + 2 * i] = {sums[i], sums[i + 1]};
    if (piece < 4) to[PAIRS] = {row_max, row_sum};
  }
}
