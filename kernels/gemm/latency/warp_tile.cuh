// A warp's part of a `latency` GEMM, which is W4A16, W8A16 or bf16, of a few tokens against weights that are read once.
//
// A and B are swapped: weights take the 16-row side of the MMA and tokens its 8 columns. A warp owns some weight rows
// and every K_SPLITS-th 128-byte *k-block* along them. Activations stay bf16.
//
// Weight rows go in *row pairs* that end in one thread: a gate row and its up row when GATED, and otherwise one from
// each half of the warp's rows.
//
// Constants: FORMAT, N, K, BIASED, GATED; TOKENS a block; ROW_TILES of 8 row pairs a warp; ROW_WARPS along the rows;
// SPLIT_K warps and CLUSTER blocks along K; SUMMED, the warps whose sums are added (SPLIT_K, or a multiple).
#pragma once
#include "common/formats.cuh"
#include "common/memory.cuh"
#include "common/mma.cuh"
#include "common/warp.cuh"
#include "gemm/four_bit.cuh"
#include "gemm/glu.cuh"

constexpr bool FP8 = FORMAT == FP8_BLOCK || FORMAT == FP8_ROW;
constexpr int ROW_BYTES = FOUR_BIT ? four_bit_row_bytes(K) : FP8 ? K : 2 * K;
constexpr int BLOCK_K = FOUR_BIT ? 256 : FP8 ? 128 : 64;
constexpr int K_BLOCKS = ceil_div(K, BLOCK_K);
constexpr int K_SPLITS = SPLIT_K * CLUSTER;
constexpr int WARP_K_BLOCKS = ceil_div(K_BLOCKS, K_SPLITS);
constexpr int WARP_PAIRS = 8 * ROW_TILES;
constexpr int BLOCK_PAIRS = WARP_PAIRS * ROW_WARPS;
constexpr int SIDE_ROWS = GATED ? N / 2 : WARP_PAIRS;  // from a pair's first row to its second
constexpr int WARPS = SUMMED * ROW_WARPS;
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);

// A four-bit row may end after any lane's quarter of a k-block. The other lanes' activations are then zero.
static_assert(K % (FOUR_BIT ? BLOCK_K / 4 : BLOCK_K) == 0);

// FP8 weights are widened to bf16 times 2^-120. Activations make up most of that, and the scales the rest.
constexpr bf16x2 ACTIVATION_GAIN = 0x6f806f80;  // 2^96
constexpr float SCALE_GAIN = 0x1p24f;

// All the experts' rows, which the tensor map sees as one matrix of bytes.
struct Weight {
  const u8* values;
  const float* scales;
  const float* bias;
};

constexpr int row_of(int pair, int side) { return (GATED ? pair : 2 * pair - pair % WARP_PAIRS) + side * SIDE_ROWS; }

constexpr bool has_row(int pair, int side) {
  return N % (2 * BLOCK_PAIRS) == 0 || (GATED ? pair < N / 2 : row_of(pair, side) < N);
}

// A lane's share of one token's activations for one k-block, in the order of the weight bytes that the lane reads.
struct Activations {
  static constexpr int WORDS = BLOCK_K / 8;
  bf16x2 words[WORDS];

  static INLINE int column(int word) { return 2 * (lane_id() % 4 * WORDS + word); }

  // Zeros if `row` is null, or `first_column` negative.
  INLINE void load(const bf16* row, int first_column) {
    const bool inside = first_column >= 0 && (K % BLOCK_K == 0 || first_column + column(0) < K);
#pragma unroll
    for (int i = 0; i < WORDS; i += 4) set(i, load_or_zero(row + first_column + column(i), row && inside));
  }

  // Makes what was loaded suit the widened weights.
  INLINE void prepare() {
#pragma unroll
    for (bf16x2& word : words) word = FP8 ? multiply(word, ACTIVATION_GAIN) : word;
#pragma unroll
    for (int i = 0; FOUR_BIT && i < WORDS; i += 4)
      set(i, in_code_order({words[i], words[i + 1], words[i + 2], words[i + 3]}));
  }

  INLINE void set(int i, uint4 v) { words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w; }
};

// Any order of columns will do, as long as weights and activations share it.
INLINE void multiply_chunk(uint4 first, uint4 second, uint2 side_scales, int half,
                           const Activations (&activations)[TOKEN_TILES], float (&partial)[TOKEN_TILES][4]) {
  constexpr int MMAS = Activations::WORDS / 4;
  const u32 x[] = {first.x, first.y, first.z, first.w}, y[] = {second.x, second.y, second.z, second.w};
#pragma unroll
  for (int i = 0; i < MMAS; ++i) {
    u32 a[4];
    if constexpr (FOUR_BIT) {
      const int group = (32 * half + 4 * i) / GROUP_COLUMNS;
      const bf16x2 x_scale = group_scale(side_scales.x, group), y_scale = group_scale(side_scales.y, group);
      const int pair = 2 * (i % 2);
      a[0] = widen_codes(x[i / 2], pair, x_scale), a[2] = widen_codes(x[i / 2], pair + 1, x_scale);
      a[1] = widen_codes(y[i / 2], pair, y_scale), a[3] = widen_codes(y[i / 2], pair + 1, y_scale);
    } else if constexpr (FP8) {
      a[0] = shift_e4m3<0>(x[i]), a[1] = shift_e4m3<0>(y[i]), a[2] = shift_e4m3<1>(x[i]), a[3] = shift_e4m3<1>(y[i]);
    } else {
      a[0] = x[2 * i], a[1] = y[2 * i], a[2] = x[2 * i + 1], a[3] = y[2 * i + 1];
    }
    const int word = 2 * (half * MMAS + i);
#pragma unroll
    for (int n = 0; n < TOKEN_TILES; ++n)
      mma_bf16(partial[n], a, activations[n].words[word], activations[n].words[word + 1]);
  }
}

INLINE void put(bf16& to, float value) { to = to_bf16(value); }
INLINE void put(float& to, float value) { to = value; }

// Writes one pair's result to a token's row: SwiGLU's value when GATED, and otherwise both.
template <typename Value>
INLINE void store_pair(Value* row, int pair, float2 sums, float gain) {
  if (has_row(pair, 0)) put(row[row_of(pair, 0)], gain * (GATED ? glu(sums.x, sums.y) : sums.x));
  if (!GATED && has_row(pair, 1)) put(row[row_of(pair, 1)], gain * sums.y);
}
