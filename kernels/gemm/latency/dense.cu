// The `latency` back end's dense GEMM, a GEMV for a few tokens: out[tokens, N] = in[tokens, K] x weight[N, K]^T, or
// SwiGLU of it when GATED.
// Constants: those of `mainloop.cuh`; F32_OUT; NORMED, to fuse the input's RMSNorm.
// Grid: (blocks of row pairs x CLUSTER, blocks of tokens).
#include "gemm/latency/mainloop.cuh"

static_assert(!NORMED || (ROUNDS <= 2 && TOKENS <= 8 && CLUSTER == 1 && !FOUR_BIT && !BIASED));

// The norm's weight multiplies the activations, and its scale the results.
struct InputNorm {
  Activations weights[ROUNDS];
  float squares[2] = {};

  INLINE InputNorm(const Mainloop& mainloop, const float* weight) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const float* k_block = weight + max(mainloop.round_column(round), 0);
#pragma unroll
      for (int word = 0; word < Activations::WORDS; word += 2) {
        const float4 v = *(const float4*)(k_block + Activations::column(word));
        weights[round].words[word] = pack(v.x, v.y), weights[round].words[word + 1] = pack(v.z, v.w);
      }
    }
  }

  INLINE void apply(int round, Activations& activations) {
#pragma unroll
    for (int i = 0; i < Activations::WORDS; ++i) {
      const float2 pair = unpack(activations.words[i]);
      squares[i % 2] += pair.x * pair.x + pair.y * pair.y;
      activations.words[i] =
          multiply(activations.words[i], round == 0 ? weights[0].words[i] : weights[ROUNDS - 1].words[i]);
    }
  }

  // Adds up the lanes that hold the same token.
  INLINE void leave_squares(float (&by_token)[TOKENS]) const {
    float sum = warp_sum<4>(squares[0] + squares[1]);
#pragma unroll
    for (int offset = 4 * TOKENS; offset < 32; offset *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, offset);
    if (lane_id() % 4 == 0 && lane_id() / 4 < TOKENS) by_token[lane_id() / 4] = sum;
  }
};

// A block spreads its early loads over `clocks_a_block` for each block from it to the last, up to `preload_clocks`.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    dense(const __grid_constant__ TensorMap map, Weight weight, const bf16* in, int in_stride, void* out,
          int out_stride, int tokens, const float* norm_weight, float epsilon, int preload_clocks, int clocks_a_block) {
  __shared__ float squares[NORMED ? SPLIT_K : 1][TOKENS];
  pdl_launch_dependents();
  const int warp = warp_id();
  const int first_pair = blockIdx.x / CLUSTER * BLOCK_PAIRS;
  const int first_token = blockIdx.y * TOKENS;
  Mainloop mainloop(map, blockIdx.x % CLUSTER * SPLIT_K + warp % SPLIT_K, [&](int token) {
    return first_token + token < tokens ? in + i64(first_token + token) * in_stride : nullptr;
  });
  const int clocks = min(preload_clocks, clocks_a_block * int(gridDim.x - blockIdx.x));
  mainloop.request_weights(weight, 0, first_pair + warp / SPLIT_K * WARP_PAIRS, clocks);

  if constexpr (NORMED) {
    InputNorm norm(mainloop, norm_weight);
    pdl_wait();
    mainloop.request_inputs();
    mainloop.multiply([&](int round, Activations& activations) { norm.apply(round, activations); });
    if (warp < SPLIT_K) norm.leave_squares(squares[warp]);
  } else {
    pdl_wait();
    mainloop.request_inputs();
    mainloop.multiply();
  }

  Mainloop::finish([&](int token, int pair, float2 sums) {
    if (first_token + token >= tokens) return;
    float gain = 1.0f;
    if constexpr (NORMED) {
      float sum = 0.0f;
#pragma unroll
      for (const auto& by_token : squares) sum += by_token[token];
      gain = rsqrtf(sum * (1.0f / K) + epsilon);
    }
    const i64 start = i64(first_token + token) * out_stride;
    if (F32_OUT) store_pair((float*)out + start, first_pair + pair, sums, gain);
    if (!F32_OUT) store_pair((bf16*)out + start, first_pair + pair, sums, gain);
  });
}
