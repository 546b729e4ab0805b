// From the partial sums of `update_streams.cu`: the streams' weighted sum, and the weights that the next update mixes
// by. Constants: those of `streams.cuh`. A block takes a token. Each warp works out every logit, one to a lane.
#include "norm/streams.cuh"

INLINE float sigmoid(float logit) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * logit)); }

// Makes a matrix, of which each half of the warp has all 16 logits, nearly doubly stochastic.
INLINE float sinkhorn(float logit, float epsilon, int iterations) {
  const auto by_column = [&](float value) {
    float sum = value + __shfl_xor_sync(ALL_LANES, value, 4);
    sum += __shfl_xor_sync(ALL_LANES, sum, 8);
    return __fdividef(value, sum + epsilon);
  };
  float value = fast_exp2(LOG2_E * (logit - warp_max<STREAMS>(logit)));
  value = by_column(__fdividef(value, warp_sum<STREAMS>(value)) + epsilon);
  for (int i = 1; i < iterations; ++i) value = by_column(__fdividef(value, warp_sum<STREAMS>(value) + epsilon));
  return value;
}

extern "C" __global__ void collapse_streams(StridedRows streams, const float* partials, const float* base,
                                            const float* scale, float norm_epsilon, float epsilon, int iterations,
                                            float* mixing, StridedRows output) {
  pdl_launch_dependents();
  const int token = blockIdx.x;
  const int row = min(lane_id(), MIXER_ROWS - 1);
  const float own_base = base[row], own_scale = scale[min(row / STREAMS, 2)];
  pdl_wait();

  float sum = 0.0f;
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice)
    sum += partials[(i64(token) * SLICES + slice) * 32 + min(lane_id(), MIXER_ROWS)];
  const float gain = rsqrtf(__shfl_sync(ALL_LANES, sum, MIXER_ROWS) / (STREAMS * HIDDEN) + norm_epsilon);
  const float logit = sum * gain * own_scale + own_base;
  float pre[STREAMS];
#pragma unroll
  for (int j = 0; j < STREAMS; ++j) pre[j] = __shfl_sync(ALL_LANES, sigmoid(logit) + epsilon, j);

  if (MIXER_ROWS > STREAMS && warp_id() == 0) {
    const float comb = sinkhorn(__shfl_sync(ALL_LANES, logit, 2 * STREAMS + lane_id() % 16), epsilon, iterations);
    float* own = mixing + token * MIXING_WEIGHTS;
    if (lane_id() / STREAMS == 1) own[lane_id() - STREAMS] = 2.0f * sigmoid(logit);
    if (lane_id() < 16) own[STREAMS + lane_id()] = comb;
  }
  for (int piece = threadIdx.x; piece < HIDDEN / PIECE; piece += blockDim.x) {
    float sums[PIECE] = {};
#pragma unroll
    for (int j = 0; j < STREAMS; ++j) {
      float values[PIECE];
      unpack(load_piece(streams[token] + j * HIDDEN, piece), values);
#pragma unroll
      for (int i = 0; i < PIECE; ++i) sums[i] += pre[j] * values[i];
    }
    store_piece(output[token], piece, pack(sums));
  }
}
