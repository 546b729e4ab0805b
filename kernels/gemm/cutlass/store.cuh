// From the block's sums to the output.
#pragma once
#include "gemm/cutlass/block.cuh"

constexpr bool FP8_OUTPUT = RESULT == SWIGLU && FP8_INPUT;
constexpr int OUT_ROW_BYTES = (RESULT == SWIGLU ? HALF_ROWS : TILE_ROWS) * (FP8_OUTPUT ? 1 : 2);

// Takes the stages' place once they are done with, so that the output leaves in whole lines.
struct OutTile {
  uint4 rows[TILE_TOKENS][OUT_ROW_BYTES / 16 + 1];  // the spare chunk spreads rows over the banks
  float peaks[TILE_TOKENS][WARPS_ACROSS];
};
static_assert(sizeof(OutTile) <= SHARED_BYTES);

struct Writer {
  const Gemm& product;
  const Tokens& tokens;
  const Job& job;
  OutTile& out = *reinterpret_cast<OutTile*>(stages);

  INLINE void write(Sums& sums) const {
    if (FORMAT == FP8_ROW) scale_columns(sums);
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
  static INLINE void for_each_pair(Sums& sums, Visit visit) {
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
    return RESULT == SWIGLU && token(r) < job.tokens.count ? tokens.routing_weight(job.tokens.first + token(r)) : 1.0f;
  }

  INLINE void scale_columns(Sums& sums) const {
    for_each_pair<2>(sums, [&](int, int column, float& first, float& second) {
      const float2 scales = *product.row_scales(job.tokens.group, product.weight_row(job.column_tile, column));
      first *= scales.x, second *= scales.y;
    });
  }

  INLINE void write_f32(Sums& sums) const {
    for_each_pair<2>(sums, [&](int r, int column, float first, float second) {
      const int at = job.column_tile * TILE_ROWS + column;
      if (token(r) >= job.tokens.count || at >= product.n) return;
      *product.output_at<float2>(job.tokens.first + token(r), at * sizeof(float)) = {first, second};
    });
  }

  // Leaves the result in the first half.
  static INLINE void activate(Sums& sums) {
#pragma unroll
    for (auto& [gate, up] : sums) {
#pragma unroll
      for (int i = 0; i < 4 * ROW_GROUPS; ++i) gate[i / 4][i % 4] = swiglu(gate[i / 4][i % 4], up[i / 4][i % 4]);
    }
  }

  INLINE void stage_bf16(Sums& sums) const {
    float weights[2 * TOKEN_GROUPS];
#pragma unroll
    for (int r = 0; r < 2 * TOKEN_GROUPS; ++r) weights[r] = routing_weight(r);
    for_each_pair<RESULT == SWIGLU ? 1 : 2>(sums, [&](int r, int column, float first, float second) {
      reinterpret_cast<bf16x2*>(out.rows[token(r)])[column / 2] = pack(first * weights[r], second * weights[r]);
    });
  }

  // A row's weight goes into its scale, which leaves the rounding as it would be without.
  INLINE void stage_fp8(Sums& sums) const {
#if __CUDA_ARCH__ >= 890
    float peaks[2 * TOKEN_GROUPS] = {}, inverses[2 * TOKEN_GROUPS];
    for_each_pair<1>(sums, [&](int r, int, float first, float second) {
      peaks[r] = fmaxf(peaks[r], fmaxf(fabsf(first), fabsf(second)));
    });
#pragma unroll
    for (int r = 0; r < 2 * TOKEN_GROUPS; ++r) {
      const float peak = warp_max<4>(peaks[r]);
      if (lane_id() % 4 == 0) out.peaks[token(r)][threadIdx.x / 32 % WARPS_ACROSS] = peak;
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2 * TOKEN_GROUPS; ++r) inverses[r] = __fdividef(1.0f, scale_of(token(r)));
    for_each_pair<1>(sums, [&](int r, int column, float first, float second) {
      reinterpret_cast<u16*>(out.rows[token(r)])[column / 2] = pack_e4m3(first * inverses[r], second * inverses[r]);
    });
    if (threadIdx.x >= job.tokens.count) return;
    const int row = job.tokens.first + threadIdx.x;
    product.output_scales[job.column_tile * product.output_scale_stride + row] =
        scale_of(threadIdx.x) * tokens.routing_weight(row);
#endif
  }

  INLINE float scale_of(int token) const {
    float peak = 0.0f;
#pragma unroll
    for (float warps : out.peaks[token]) peak = fmaxf(peak, warps);
    return activation_scale(peak);
  }

  INLINE void send() const {
    constexpr int CHUNKS = OUT_ROW_BYTES / 16;
    const int chunk = threadIdx.x % CHUNKS, byte = job.column_tile * OUT_ROW_BYTES + 16 * chunk;
    if (RESULT == ROWS && byte >= 2 * product.n) return;
    for (int row = threadIdx.x / CHUNKS; row < job.tokens.count; row += THREADS / CHUNKS) {
      *product.output_at<uint4>(job.tokens.first + row, byte) = out.rows[row][chunk];
    }
  }
};
