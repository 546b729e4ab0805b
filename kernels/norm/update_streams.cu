// Takes a branch into the residual's streams, and multiplies the new streams by the mixer.
// Constants: those of `streams.cuh`; UPDATE, which is 0 to start the streams, 1 to add and 2 to mix.
//
// A block takes one slice of the columns (x), so that a single token reads the mixer with many SMs. Each warp keeps a
// few of the mixer's rows in registers for all of the block's tokens (y), and works the new streams out for itself.
#include "norm/streams.cuh"

constexpr int WARPS = 8;
constexpr int OWN_ROWS = ceil_div(MIXER_ROWS, WARPS);

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    update_streams(StridedRows branch, StridedRows streams, const float* mixing, const float* mixer, float* partials,
                   int tokens) {
  pdl_launch_dependents();
  const int warp = warp_id();
  const bool is_inside = blockIdx.x * SLICE_COLUMNS + PIECE * lane_id() < HIDDEN;
  const int piece = is_inside ? 32 * blockIdx.x + lane_id() : 0;
  float4 weights[OWN_ROWS][STREAMS][2];
#pragma unroll
  for (int i = 0; i < OWN_ROWS * STREAMS * 2; ++i) {
    const int row = min(warp + i / (2 * STREAMS) * WARPS, MIXER_ROWS - 1), stream = i / 2 % STREAMS;
    const float4* from = reinterpret_cast<const float4*>(mixer + (row * STREAMS + stream) * HIDDEN);
    weights[i / (2 * STREAMS)][stream][i % 2] = from[2 * piece + i % 2];
  }
  pdl_wait();

  for (int token = blockIdx.y; token < tokens; token += gridDim.y) {
    float added[PIECE], old[STREAMS][PIECE];
    unpack(load_piece(branch[token], piece), added);
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) {
      unpack(load_or_zero(streams[token] + j * HIDDEN + PIECE * piece, UPDATE && is_inside), old[j]);
    }
    __syncthreads();  // the streams change in place

    const float* by = mixing + token * MIXING_WEIGHTS;
    float dots[OWN_ROWS] = {}, squares = 0.0f;
#pragma unroll
    for (int k = 0; k < STREAMS; ++k) {
      float values[PIECE];
#pragma unroll
      for (int i = 0; i < PIECE; ++i) {
        values[i] = UPDATE == 2 ? by[k] * added[i] : added[i] + old[k][i];
#pragma unroll
        for (int j = 0; j < (UPDATE == 2 ? STREAMS : 0); ++j) values[i] += by[STREAMS * (1 + j) + k] * old[j][i];
      }
      const uint4 rounded = is_inside ? pack(values) : uint4{};
      if (warp == k && is_inside) store_piece(streams[token] + k * HIDDEN, piece, rounded);
      unpack(rounded, values);
#pragma unroll
      for (int i = 0; i < PIECE; ++i) {
        squares += values[i] * values[i];
#pragma unroll
        for (int row = 0; row < OWN_ROWS; ++row) dots[row] += values[i] * reinterpret_cast<float*>(weights[row][k])[i];
      }
    }

    float* sums = partials + (i64(token) * SLICES + blockIdx.x) * 32;
#pragma unroll
    for (int row = 0; row < OWN_ROWS; ++row) {
      const float sum = warp_sum(dots[row]);
      if (lane_id() == 0 && warp + row * WARPS < MIXER_ROWS) sums[warp + row * WARPS] = sum;
    }
    squares = warp_sum(squares);
    if (threadIdx.x == 0) sums[MIXER_ROWS] = squares;
  }
}
