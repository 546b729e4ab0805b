// The epilogue: per-channel scales, the bias, SwiGLU, FP8 quantisation, and the store through shared memory.
#pragma once
#include "gemm/cutlass/block.cuh"

constexpr bool FP8_OUTPUT = RESULT == SWIGLU && FP8_INPUT;
constexpr int OUT_ROW_BYTES = (RESULT == SWIGLU ? HALF_ROWS : TILE_ROWS) * (FP8_OUTPUT ? 1 : 2);

// Takes the stages' place once they are done with, so that the output leaves in whole lines.
struct OutTile {
  uint4 rows[TILE_TOKENS][OUT_ROW_BYTES / 16 + 1];  // the spare chunk spreads rows over the banks
  float amaxes[TILE_TOKENS][WARPS_ACROSS];
};
static_assert(sizeof(OutTile) <= SHARED_BYTES);

struct Epilogue {
  const GemmParams& gemm;
  const TokenParams& tokens;
  const WorkTile& work;
  OutTile& out = *reinterpret_cast<OutTile*>(stages);

  INLINE void write(Accumulators& sums) const {
    if (HAS_ROW_SCALES) scale_columns(sums);
    if (FOUR_BIT) restore_gain(sums);
    if (BIASED) add_bias(sums);
    if (RESULT == LOGITS) return write_f32(sums);
    __syncthreads();
    if (RESULT == SWIGLU) activate(sums);
    if constexpr (FP8_OUTPUT) {
      stage_fp8(sums);
    } else {
      stage_bf16(sums);
    }
    __syncthreads();
    send();
  }

 private:
  // Calls `visit(r, column, first, second)` for each two neighbours among the thread's sums of some halves.
  template <int HALVES, typename Visit>
  static INLINE void for_each_pair(Accumulators& sums, Visit visit) {
#pragma unroll
    for (int r = 0; r < 2 * TOKEN_GROUPS; ++r) {
#pragma unroll
      for (int i = 0; i < HALVES * ROW_GROUPS; ++i) {
        float* pair = &sums[r / 2][i / ROW_GROUPS][i % ROW_GROUPS][2 * (r % 2)];
        visit(r, first_row(i / ROW_GROUPS, i % ROW_GROUPS) + 2 * (lane_id() % 4), pair[0], pair[1]);
      }
    }
  }

  // The tile's token that is the thread's `r`th.
  static INLINE int token(int r) { return first_token(r / 2) + 8 * (r % 2) + lane_id() / 4; }

  INLINE float routing_weight(int r) const {
    return RESULT == SWIGLU && token(r) < work.tokens.count ? tokens.routing_weight(work.tokens.first + token(r))
                                                            : 1.0f;
  }

  INLINE void scale_columns(Accumulators& sums) const {
    for_each_pair<2>(sums, [&](int, int column, float& first, float& second) {
      const float2 scales = *gemm.row_scales(work.tokens.expert, gemm.weight_row(work.column_tile, column));
      first *= scales.x, second *= scales.y;
    });
  }

  static INLINE void restore_gain(Accumulators& sums) {
    for_each_pair<2>(
        sums, [](int, int, float& first, float& second) { first *= FOUR_BIT_SUM_GAIN, second *= FOUR_BIT_SUM_GAIN; });
  }

  // An expert's down GEMM has an input that is already weighted, so it weighs its bias alike.
  INLINE void add_bias(Accumulators& sums) const {
    for_each_pair<2>(sums, [&](int r, int column, float& first, float& second) {
      const bool is_weighed = RESULT != SWIGLU && token(r) < work.tokens.count;
      const float weight = is_weighed ? tokens.routing_weight(work.tokens.first + token(r)) : 1.0f;
      const int row = gemm.weight_row(work.column_tile, column);
      first += weight * gemm.bias_of(work.tokens.expert, row);
      second += weight * gemm.bias_of(work.tokens.expert, row + 1);
    });
  }

  INLINE void write_f32(Accumulators& sums) const {
    for_each_pair<2>(sums, [&](int r, int column, float first, float second) {
      const int at = work.column_tile * TILE_ROWS + column;
      if (token(r) >= work.tokens.count || at >= gemm.n) return;
      *gemm.output_at<float2>(work.tokens.first + token(r), at * sizeof(float)) = {first, second};
    });
  }

  // SwiGLU, whose result replaces the gate half.
  static INLINE void activate(Accumulators& sums) {
#pragma unroll
    for (auto& [gate, up] : sums) {
#pragma unroll
      for (int i = 0; i < 4 * ROW_GROUPS; ++i) gate[i / 4][i % 4] = glu(gate[i / 4][i % 4], up[i / 4][i % 4]);
    }
  }

  INLINE void stage_bf16(Accumulators& sums) const {
    float weights[2 * TOKEN_GROUPS];
#pragma unroll
    for (int r = 0; r < 2 * TOKEN_GROUPS; ++r) weights[r] = routing_weight(r);
    for_each_pair<RESULT == SWIGLU ? 1 : 2>(sums, [&](int r, int column, float first, float second) {
      reinterpret_cast<bf16x2*>(out.rows[token(r)])[column / 2] = pack(first * weights[r], second * weights[r]);
    });
  }

  // A row's routing weight goes into its scale, which leaves the rounding as it would be without.
  INLINE void stage_fp8(Accumulators& sums) const {
#if __CUDA_ARCH__ >= 890
    float amaxes[2 * TOKEN_GROUPS] = {};
    float inverses[2 * TOKEN_GROUPS];
    for_each_pair<1>(sums, [&](int r, int, float first, float second) {
      amaxes[r] = fmaxf(amaxes[r], fmaxf(fabsf(first), fabsf(second)));
    });
#pragma unroll
    for (int r = 0; r < 2 * TOKEN_GROUPS; ++r) {
      const float amax = warp_max<4>(amaxes[r]);
      if (lane_id() % 4 == 0) out.amaxes[token(r)][threadIdx.x / 32 % WARPS_ACROSS] = amax;
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2 * TOKEN_GROUPS; ++r) inverses[r] = __fdividef(1.0f, scale_of(token(r)));
    for_each_pair<1>(sums, [&](int r, int column, float first, float second) {
      reinterpret_cast<u16*>(out.rows[token(r)])[column / 2] = pack_e4m3(first * inverses[r], second * inverses[r]);
    });
    if (threadIdx.x >= work.tokens.count) return;
    const int row = work.tokens.first + threadIdx.x;
    gemm.output_scales[work.column_tile * gemm.output_scale_stride + row] =
        scale_of(threadIdx.x) * tokens.routing_weight(row);
#endif
  }

  INLINE float scale_of(int token) const {
    float amax = 0.0f;
#pragma unroll
    for (float warps : out.amaxes[token]) amax = fmaxf(amax, warps);
    return activation_scale(amax);
  }

  INLINE void send() const {
    constexpr int CHUNKS = OUT_ROW_BYTES / 16;
    const int chunk = threadIdx.x % CHUNKS;
    const int byte = work.column_tile * OUT_ROW_BYTES + 16 * chunk;
    if (RESULT == ROWS && byte >= 2 * gemm.n) return;
    for (int row = threadIdx.x / CHUNKS; row < work.tokens.count; row += THREADS / CHUNKS) {
      *gemm.output_at<uint4>(work.tokens.first + row, byte) = out.rows[row][chunk];
    }
  }
};
