// A dense product for a few tokens: out[tokens, N] = in[tokens, K] x weight[N, K]^T, or SwiGLU of it when GATED.
// Constants: those of stream.cuh; F32_OUT; NORMED, to take the input's RMSNorm on the way.
// Grid: (blocks of pairs x CLUSTER, blocks of tokens).
#include "common/ahead.cuh"
#include "gemm/stream.cuh"

// The norm's weight multiplies the activations, and its scale the results.
struct InputNorm {
  Activations weights[ROUNDS];

  INLINE InputNorm(const Stream& stream, const float* weight) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const float* step = weight + max(stream.round_column(round), 0);
#pragma unroll
      for (int word = 0; word < Activations::WORDS; word += 2) {
        const float4 v = *(const float4*)(step + Activations::column(word));
        weights[round].words[word] = pack(v.x, v.y), weights[round].words[word + 1] = pack(v.z, v.w);
      }
    }
  }

  INLINE void operator()(int round, Activations& activations) const {
#pragma unroll
    for (int i = 0; i < Activations::WORDS; ++i)
      activations.words[i] = multiply(activations.words[i], weights[round].words[i]);
  }

  static INLINE float scale(const bf16* row, float epsilon) {
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < ceil_div(K, 256); ++i) {
      const int column = 256 * i + 8 * lane_id();
      float values[8];
      unpack(column < K ? *(const uint4*)(row + column) : uint4{0, 0, 0, 0}, values);
#pragma unroll
      for (float value : values) squares += value * value;
    }
    return rsqrtf(warp_sum(squares) / K + epsilon);
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    skinny(const __grid_constant__ TensorMap map, Weight weight, const bf16* in, int in_stride, void* out,
           int out_stride, int tokens, const float* norm_weight, float epsilon, Ahead ahead) {
  __shared__ float norm_scales[TOKENS];
  let_next_start();
  const int warp = warp_id(), first_pair = blockIdx.x / CLUSTER * BLOCK_PAIRS, first_token = blockIdx.y * TOKENS;
  Stream stream(map, weight, 0, first_pair + warp / SPLIT * WARP_PAIRS, blockIdx.x % CLUSTER * SPLIT + warp % SPLIT);
  const auto row = [&](int token) {
    return first_token + token < tokens ? in + i64(first_token + token) * in_stride : nullptr;
  };
  const bf16* inputs[TOKEN_TILES];
#pragma unroll
  for (int tile = 0; tile < TOKEN_TILES; ++tile) inputs[tile] = row(lane_token(tile));

  if constexpr (NORMED) {
    const InputNorm norm(stream, norm_weight);
    wait_for_inputs();
    stream.multiply(inputs, norm);
    for (int token = warp; token < TOKENS && row(token); token += WARPS) {
      const float scale = InputNorm::scale(row(token), epsilon);
      if (lane_id() == 0) norm_scales[token] = scale;
    }
  } else {
    wait_for_inputs();
    stream.multiply(inputs);
  }
  if (warp == WARPS - 1 && blockIdx.y == 0) ahead.prefetch(blockIdx.x, gridDim.x);

  Stream::finish([&](int token, int pair, float2 sums) {
    if (first_token + token >= tokens) return;
    const i64 start = i64(first_token + token) * out_stride;
    const float gain = NORMED ? norm_scales[token] : 1.0f;
    if (F32_OUT) store_pair((float*)out + start, first_pair + pair, sums, gain);
    if (!F32_OUT) store_pair((bf16*)out + start, first_pair + pair, sums, gain);
  });
}
