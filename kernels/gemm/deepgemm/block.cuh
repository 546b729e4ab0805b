// A block's warp roles, its shared memory, and the persistent tile scheduler.
// Constants: GATHERS, CLUSTER, OUT_BUFFERS, SHARED_BYTES, on tcgen05 BLOCK_SCALED, and those of `gemm/operands.cuh`.
#pragma once
#include "common/block_scaled.cuh"
#include "common/pdl.cuh"
#include "common/tma.cuh"
#include "common/warp.cuh"
#include "common/wgmma.cuh"

// The sm_100 family has tcgen05 in place of WGMMA.
#define HAS_TCGEN05 (__CUDA_ARCH__ >= 1000)
#if !HAS_TCGEN05
constexpr bool BLOCK_SCALED = false;
#endif

// Block-scaled MMAs take four-bit weights as they are, 128 columns to a k-block. MXFP4 meets an FP8 input, and NVFP4
// that of `gemm/quantise_fp4_pairs.cu`.
constexpr bool WIDENS = FOUR_BIT && !BLOCK_SCALED;
constexpr bool FP4_WEIGHTS = FOUR_BIT && BLOCK_SCALED;
constexpr bool FP4_INPUT = FP4_WEIGHTS && FORMAT == NVFP4;
static_assert(!BLOCK_SCALED || FORMAT == FP8_BLOCK || FORMAT == MXFP4 || FORMAT == NVFP4);

// Each math warp takes 16 tokens, or widens 32 weight rows. A block-scaled MMA always has 128 tokens, and so eight. The
// loaders come after them, and then the warp that issues tcgen05's MMAs.
constexpr int MATH_THREADS = (WIDENS || BLOCK_SCALED ? 2 : ceil_div(TILE_TOKENS, 64)) * WARPGROUP;
constexpr int MATH_WARPS = MATH_THREADS / 32;
constexpr bool REALLOCATES_REGISTERS = (HAS_TCGEN05 || MATH_THREADS > WARPGROUP) && TILE_ROWS > 128;
constexpr int ISSUING_WARP = MATH_WARPS + (GATHERS || REALLOCATES_REGISTERS ? 4 : 2);
constexpr int THREADS = 32 * (ISSUING_WARP + (!HAS_TCGEN05 ? 0 : REALLOCATES_REGISTERS ? 4 : 1));

// A cluster either multicasts its weights to CLUSTER tiles of tokens, or divides one tile's K among SPLIT_K blocks.
static_assert(CLUSTER == 1 || (CLUSTER == 2 && SPLIT_K == 1));
static_assert(TILE_TOKENS % 16 == 0 && TILE_TOKENS <= 128 && TILE_ROWS % 64 == 0 && TILE_ROWS <= 256);
static_assert(FP8_INPUT == (FORMAT != BF16 && !WIDENS && !FP4_INPUT), "the tensor cores take no other pair");

// The runs of a tile's weight rows that never straddle two block scales.
constexpr int SCALE_RUN = TILE_ROWS % SCALE_BLOCK == 0 ? SCALE_BLOCK : 64;
constexpr int SCALE_RUNS = FORMAT == FP8_BLOCK ? TILE_ROWS / SCALE_RUN : 0;

// A k-block's scales for each token, and for each four-bit weight row.
constexpr int TOKEN_SCALE_WORDS = FP4_INPUT ? 4 : 1;
constexpr int TOKEN_SCALE_BYTES = 4 * TOKEN_SCALE_WORDS;
constexpr int ROW_SCALE_BYTES = group_scale_bytes(SCALE_BLOCK);
// The same in the factor tiles of `common/block_scaled.cuh`.
constexpr int INPUT_FACTOR_TILES = TOKEN_SCALE_WORDS;
constexpr int WEIGHT_FACTOR_TILES = (FP4_WEIGHTS ? ROW_SCALE_BYTES / 4 : 1) * TILE_ROWS / 128;
constexpr int FACTOR_TILES = BLOCK_SCALED ? INPUT_FACTOR_TILES + WEIGHT_FACTOR_TILES : 0;

// Offsets in shared memory. An MMA reads at least 64 tokens: past a shorter tile it finds weights, and the rows that
// come of them are never stored.
constexpr int INPUT_BYTES = TILE_TOKENS * BLOCK_K_BYTES;
constexpr int WEIGHT_ROW_BYTES = WIDENS ? FOUR_BIT_BLOCK_K / 2 : FP4_INPUT ? SCALE_BLOCK / 2 : BLOCK_K_BYTES;
// Codes that are widened have a ring of their own, since TMA is slow with rows as short as one k-block's.
constexpr int STAGE_BYTES = INPUT_BYTES + (WIDENS ? 0 : TILE_ROWS * WEIGHT_ROW_BYTES);
constexpr int CODE_SLOTS = WIDENS ? 3 : 0;
constexpr int SLOT_K_BLOCKS = BLOCK_K_BYTES / WEIGHT_ROW_BYTES;
constexpr int SLOT_BYTES = TILE_ROWS * BLOCK_K_BYTES;
constexpr int OUT_BUFFER_BYTES = 16 * 128;
constexpr int WEIGHT_SCALE_BYTES = FP4_WEIGHTS ? TILE_ROWS * ROW_SCALE_BYTES : 4 * sizeof(float);
constexpr int STAGE_SCALE_BYTES = WIDENS ? 0 : WEIGHT_SCALE_BYTES + 16 * MATH_WARPS * TOKEN_SCALE_BYTES;
constexpr int CODES_AT = STAGES * STAGE_BYTES;
constexpr int OUT_BUFFERS_AT = CODES_AT + CODE_SLOTS * SLOT_BYTES;
constexpr int FACTORS_AT = OUT_BUFFERS_AT + (WIDENS ? 0 : TILE_TOKENS / 16 * OUT_BUFFERS * OUT_BUFFER_BYTES);
constexpr int SCALES_AT = FACTORS_AT + STAGES * FACTOR_TILES * FACTOR_TILE_BYTES;
constexpr int BARRIERS_AT = SCALES_AT + STAGES * STAGE_SCALE_BYTES;
constexpr int INBOX_BARRIERS_AT = BARRIERS_AT + Ring<STAGES>::BYTES + Ring<CODE_SLOTS>::BYTES;
constexpr int PARTIALS_AT = INBOX_BARRIERS_AT + 8 * MATH_WARPS;
constexpr int PARTIALS_BYTES = HAS_TCGEN05 ? 80 : 0;
static_assert(PARTIALS_AT + PARTIALS_BYTES == SHARED_BYTES);

extern __shared__ __align__(1024) u8 shared[];

template <typename T>
INLINE T& shared_at(int offset) {
  return *reinterpret_cast<T*>(shared + offset);
}

INLINE u32 shared_address(int offset) { return shared_address(shared) + offset; }

// Hides where a value came from. The assembler would rather work it out again, between a stage's arrival and its WGMMA.
INLINE u32 settled(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

// The ring, and the offsets of what its current stage holds.
struct Stages : Ring<STAGES> {
  // A slot's bytes count towards the stage of its first k-block, so only its `empty` barrier is used.
  Ring<CODE_SLOTS> code_slots{barriers + Ring<STAGES>::BYTES};

  INLINE int codes() const { return CODES_AT + code_slots.stage * SLOT_BYTES; }
  INLINE int input() const { return stage * STAGE_BYTES; }
  INLINE int weights() const { return input() + INPUT_BYTES; }
  INLINE int weight_scales() const { return SCALES_AT + stage * STAGE_SCALE_BYTES; }
  INLINE int input_scales() const { return weight_scales() + WEIGHT_SCALE_BYTES; }
  INLINE int factor_tile(int tile) const { return FACTORS_AT + (stage * FACTOR_TILES + tile) * FACTOR_TILE_BYTES; }
};

// A math thread's accumulators, laid out as `common/wgmma.cuh` says.
using Accumulators = float[TILE_ROWS / 2];

// The arrivals on a stage's `empty` barrier: every warp that reads what this block loads, or its block-scaled MMAs.
constexpr int READER_ARRIVALS = (BLOCK_SCALED ? 1 : MATH_WARPS) * CLUSTER;

INLINE void release(const Stages& stages) {
  if (CLUSTER == 1 && lane_id() == 0) stages.empty().arrive();
  if (CLUSTER > 1 && lane_id() < CLUSTER) stages.empty().arrive_in_block(lane_id());
}

// One tile of the output, or under split-K one part of its sum.
struct WorkTile {
  TokenTile tokens;
  int column_tile;
  int first_k_block, end_k_block;
  bool multicasts;  // with the cluster's other block
};

// The height of `swizzled_tile_order`'s bands, in tiles of tokens. Each band reads the whole weight, so a heavy weight
// wants tall bands. A light one stays in L2, and low bands then write whole rows of the output at a time, which memory
// takes faster.
INLINE int band_height(const GemmParams& gemm) {
  constexpr int WEIGHT_BYTES_A_TILE = 4 << 20;
  return min(max(ceil_div(gemm.n * gemm.k_blocks, WEIGHT_BYTES_A_TILE / WEIGHT_ROW_BYTES), 2), 16);
}

// The tile scheduler. Every warp walks the same tiles on its own, so the loaders can run ahead into the next.
template <typename Visit>
INLINE void for_each_work_tile(const GemmParams& gemm, const TokenParams& tokens, Visit visit) {
  constexpr int BLOCKS = CLUSTER * SPLIT_K;
  const int band = ceil_div(band_height(gemm), CLUSTER);
  const int token_tiles = ceil_div(tokens.tile_count(), CLUSTER);
  const int column_tiles = gemm.column_tiles();
  const int rank = blockIdx.x % CLUSTER;
  const int part = blockIdx.x % SPLIT_K;
  for (int index = blockIdx.x / BLOCKS; index < token_tiles * column_tiles; index += gridDim.x / BLOCKS) {
    const auto [token_tile, column_tile] = swizzled_tile_order(index, band, token_tiles, column_tiles);
    const TokenTile own = tokens.tile(token_tile * CLUSTER + rank);
    const bool multicasts = CLUSTER > 1 && tokens.tile(token_tile * CLUSTER + 1 - rank).expert == own.expert;
    visit(WorkTile{own, column_tile, gemm.first_k_block(part), gemm.first_k_block(part + 1), multicasts});
  }
}
