// The epilogue: per-channel scales, the bias, SwiGLU, quantisation and the TMA store. Each warp stores its 16 tokens
// alone, so no warp waits for another.
#pragma once
#include "common/int8_rows.cuh"
#include "gemm/deepgemm/block.cuh"
#include "gemm/ue8m0.cuh"

// Well-filled experts write more rows than L2 holds, which would only push the weights out.
constexpr CacheHint OUTPUT_HINT =
    GROUPED && RESULT != SWIGLU && TILE_TOKENS == 128 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;

// A row's routing weight goes into its FP8 scale, which leaves the rounding as it would be without. A scale that must
// be a power of two cannot take it.
constexpr bool WEIGHS_SCALES = FP8_INPUT && !BLOCK_SCALED;

// The output leaves in pieces of 16 tokens by 128 bytes, through the warp's own buffers, while the next tile begins.
struct Epilogue {
  const TensorMap& map;
  const GemmParams& gemm;
  int warp;
  int first;  // the warp's first row of the output
  int count;

  INLINE void write(Accumulators& sums, const TokenParams& tokens, const WorkTile& work) const {
    if (FORMAT == FP8_ROW) scale_columns(sums, work);
    if (FP4_INPUT) apply_global_scales(sums, tokens, work);
    if (BIASED) add_bias(sums, tokens, work);
    if constexpr (RESULT == ROWS) {
      write_bf16(sums, work.column_tile);
    } else if constexpr (RESULT == INT8_ROWS) {
      write_int8(sums, work.column_tile);
    } else if constexpr (RESULT == LOGITS) {
      write_f32(sums, work.column_tile);
    } else {
      float weights[2], values[HALF_ROWS / 2];
      for (int r = 0; r < 2; ++r) weights[r] = row(r) < count ? tokens.routing_weight(first + row(r)) : 0.0f;
#pragma unroll
      for (int i = 0; i < HALF_ROWS / 2; ++i) {
        values[i] = glu(sums[i], sums[HALF_ROWS / 2 + i]) * (WEIGHS_SCALES ? 1.0f : weights[i / 2 % 2]);
      }
      if constexpr (FP8_INPUT) {
        write_fp8(values, weights, work.column_tile);
      } else {
        write_bf16(values, work.column_tile);
      }
    }
  }

 private:
  // A thread's two rows, and the first of its two columns in each eight.
  static INLINE int row(int r) { return lane_id() / 4 + 8 * r; }
  static INLINE int column(int eight) { return 8 * eight + 2 * (lane_id() % 4); }

  INLINE void scale_columns(Accumulators& sums, const WorkTile& work) const {
#pragma unroll
    for (int i = 0; i < TILE_ROWS / 8; ++i) {
      const float2 scales = *gemm.row_scales(work.tokens.expert, gemm.weight_row(work.column_tile, 8 * i) + column(0));
      sums[4 * i] *= scales.x, sums[4 * i + 1] *= scales.y, sums[4 * i + 2] *= scales.x, sums[4 * i + 3] *= scales.y;
    }
  }

  // NVFP4's f32 scales: the tokens', which follow those of their last k-block, and the weight rows'. The lanes share
  // out the loads of those, since all that a thread needs would not fit beside its sums.
  INLINE void apply_global_scales(Accumulators& sums, const TokenParams& tokens, const WorkTile& work) const {
    const float* of_tokens = gemm.input_scales + gemm.k_blocks * gemm.input_scale_stride * TOKEN_SCALE_WORDS;
    float own[2];
    for (int r = 0; r < 2; ++r) own[r] = row(r) < count ? of_tokens[tokens.input_row(first + row(r))] : 0.0f;
    float2 held[TILE_ROWS / 64];
#pragma unroll
    for (int i = 0; i < TILE_ROWS / 64; ++i) {
      held[i] = *gemm.row_scales(work.tokens.expert, gemm.weight_row(work.column_tile, 64 * i) + 2 * lane_id());
    }
#pragma unroll
    for (int i = 0; i < TILE_ROWS / 8; ++i) {
      const int holder = column(i % 8) / 2;
      const float x = __shfl_sync(ALL_LANES, held[i / 8].x, holder), y = __shfl_sync(ALL_LANES, held[i / 8].y, holder);
      for (int r = 0; r < 2; ++r) sums[4 * i + 2 * r] *= own[r] * x, sums[4 * i + 2 * r + 1] *= own[r] * y;
    }
  }

  // An expert's down GEMM has an input that is already weighted, so it weighs its bias alike.
  INLINE void add_bias(Accumulators& sums, const TokenParams& tokens, const WorkTile& work) const {
    float shares[2];
    for (int r = 0; r < 2; ++r)
      shares[r] = RESULT != SWIGLU && row(r) < count ? tokens.routing_weight(first + row(r)) : 1.0f;
#pragma unroll
    for (int i = 0; i < TILE_ROWS / 2; ++i) {
      const int weight_row = gemm.weight_row(work.column_tile, i / 4 * 8) + column(0) + i % 2;
      sums[i] += shares[i / 2 % 2] * gemm.bias_of(work.tokens.expert, weight_row);
    }
  }

  INLINE void write_f32(const Accumulators& sums, int column_tile) const {
#pragma unroll
    for (int i = 0; i < TILE_ROWS / 4; ++i) {
      const int at = column_tile * TILE_ROWS + column(i / 2);
      if (row(i % 2) >= count || at >= gemm.n) continue;
      *gemm.output_at<float2>(first + row(i % 2), at * sizeof(float)) = {sums[2 * i], sums[2 * i + 1]};
    }
  }

  template <int COUNT>
  INLINE void write_bf16(const float (&values)[COUNT], int column_tile) const {
    constexpr int PIECES = COUNT / 32;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const int buffer = take_buffer(piece);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* v = values + 32 * piece + 8 * i;
        stmatrix(shared_address(buffer) + swizzled(lane_id() % 16, 2 * i + lane_id() / 16),
                 {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])});
      }
      send(buffer, 128 * (column_tile * PIECES + piece));
    }
  }

  INLINE void write_int8(const Accumulators& sums, int column_tile) const {
    constexpr int PIECES = TILE_ROWS / INT8_PIECE;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const int piece_in_row = column_tile * PIECES + piece;
      if (piece > 0 && piece_in_row * INT8_PIECE >= gemm.n) return;
      const float* values = sums + INT8_PIECE / 2 * piece;
      float amax[4] = {}, inverse[2];
#pragma unroll
      for (int i = 0; i < INT8_PIECE / 2; ++i) amax[i % 4] = max_magnitude(amax[i % 4], values[i]);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const bf16 scale = int8_scale(max_magnitude(amax[2 * r], amax[2 * r + 1]));
        inverse[r] = __fdividef(1.0f, to_float(scale));
        const int offset = int8_scale_offset(gemm.n, piece_in_row, lane_id() % 4);
        if (row(r) < count) *gemm.output_at<bf16>(first + row(r), offset) = scale;
      }
      const auto word = [&](int sixteen, int r) {
        const float* v = values + 8 * sixteen + 2 * r;
        return pack_int8(v[0], v[1], v[4], v[5], inverse[r]);
      };
      const int buffer = take_buffer(piece);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        stmatrix(shared_address(buffer) + swizzled(lane_id() % 16, i + lane_id() / 16),
                 {word(i, 0), word(i, 1), word(i + 1, 0), word(i + 1, 1)});
      }
      send(buffer, INT8_PIECE * piece_in_row);
    }
  }

  template <int COUNT>
  INLINE void write_fp8(const float (&values)[COUNT], const float (&weights)[2], int column_tile) const {
    const int buffer = take_buffer(0);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float amax = 0.0f;
#pragma unroll
      for (int i = 2 * r; i < COUNT; i += 4) amax = fmaxf(amax, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
      amax = warp_max<4>(amax);
      const float scale = BLOCK_SCALED ? ue8m0_activation_scale(amax) : activation_scale(amax);
      const float inverse = __fdividef(1.0f, scale);
#pragma unroll
      for (int i = 0; i < COUNT / 4; ++i) {
        const float* v = values + 4 * i + 2 * r;
        shared_at<u16>(buffer + swizzled(row(r), i / 2) + column(i % 2)) = pack_e4m3(v[0] * inverse, v[1] * inverse);
      }
      if (lane_id() % 4 == 0 && row(r) < count) {
        gemm.output_scales[column_tile * gemm.output_scale_stride + first + row(r)] =
            WEIGHS_SCALES ? scale * weights[r] : scale;
      }
    }
    send(buffer, 128 * column_tile);
  }

  INLINE int take_buffer(int piece) const {
    if (piece == 0) tma_store_wait<0>();
    if (piece >= OUT_BUFFERS) tma_store_wait<OUT_BUFFERS - 1>();
    __syncwarp();
    return OUT_BUFFERS_AT + (warp * OUT_BUFFERS + piece % OUT_BUFFERS) * OUT_BUFFER_BYTES;
  }

  // Padding is not worth its bandwidth, so a short piece is stored by hand.
  INLINE void send(int buffer, int first_byte) const {
    if (count >= 16) {
      fence_proxy_async();
      __syncwarp();
      if (lane_id() == 0) tma_store(map, shared_address(buffer), first_byte, first, OUTPUT_HINT), tma_store_commit();
      return;
    }
    __syncwarp();
    const int chunk = lane_id() % 8;
    const int byte = first_byte + 16 * chunk;
    if (RESULT == ROWS && byte >= 2 * gemm.n) return;
#pragma unroll 1
    for (int r = lane_id() / 8; r < count; r += 4) {
      *gemm.output_at<uint4>(first + r, byte) = shared_at<uint4>(buffer + swizzled(r, chunk));
    }
  }
};
