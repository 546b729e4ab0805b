// How a block's warps share its tile, and how its stages are laid out.
// Constants: THREADS, SHARED_BYTES, and those of `gemm/operands.cuh`.
#pragma once
#include "common/pdl.cuh"
#include "common/memory.cuh"
#include "common/warp.cuh"

static_assert(SPLIT_K == 1);

// W8A16, FP8 weights against bf16 activations: the weights become bf16 in registers, exactly.
constexpr bool WIDENS = (FORMAT == FP8_BLOCK || FORMAT == FP8_ROW) && !FP8_INPUT;

// A four-bit k-block takes two chunks of a weight row's place in a stage, and its word of scales starts the third.
constexpr int CODE_CHUNKS = 2;

// A warp takes the same rows of each half of the tile, so a thread has both the gate and the up of its columns.
constexpr int WARPS_ACROSS = lesser(TILE_ROWS / 16, TILE_TOKENS > 64 ? 4 : 8);
constexpr int WARPS_DOWN = THREADS / 32 / WARPS_ACROSS;
constexpr int TOKEN_GROUPS = TILE_TOKENS / WARPS_DOWN / 16;  // of 16 tokens, for a warp
constexpr int ROW_GROUPS = HALF_ROWS / WARPS_ACROSS / 8;     // of 8 rows, for a warp in each half
static_assert(16 * TOKEN_GROUPS * WARPS_DOWN == TILE_TOKENS && 16 * ROW_GROUPS * WARPS_ACROSS == TILE_ROWS);
static_assert(SCALE_BLOCK % HALF_ROWS == 0, "each half has one block scale");

// The first of the warp's 16 tokens or 8 rows in a group.
INLINE int first_token(int group) { return 16 * (threadIdx.x / 32 / WARPS_ACROSS * TOKEN_GROUPS + group); }
INLINE int first_row(int half, int group) {
  return half * HALF_ROWS + 8 * (threadIdx.x / 32 % WARPS_ACROSS * ROW_GROUPS + group);
}

using Accumulators = float[TOKEN_GROUPS][2][ROW_GROUPS][4];

constexpr int INPUT_BLOCK_K_BYTES = WIDENS ? 2 * BLOCK_K_BYTES : BLOCK_K_BYTES;

// Rows are swizzled in 16-byte chunks, so that the rows that a warp reads at once use different banks.
struct Stage {
  uint4 weights[TILE_ROWS][BLOCK_K_BYTES / 16];
  uint4 input[TILE_TOKENS][INPUT_BLOCK_K_BYTES / 16];
  float input_scales[TILE_TOKENS];
  float weight_scales[2];
  u8 padding[120];

  INLINE uint4& weight_chunk(int row, int chunk) { return weights[row][chunk ^ row % 8]; }
  INLINE uint4& input_chunk(int row, int chunk) {
    return input[row][chunk ^ (FOUR_BIT ? row % 2 * 4 : WIDENS ? row % 4 * 2 : row % 8)];
  }
};
static_assert(STAGES >= 2 && STAGES * sizeof(Stage) == SHARED_BYTES);

extern __shared__ __align__(128) Stage stages[];

struct WorkTile {
  TokenTile tokens;
  int column_tile;
};
