// The math warps' mainloop and epilogue for four-bit weights on Hopper, which has no four-bit MMA.
//
// Only WGMMA's left operand can come from registers, so the operands are swapped: weights are widened into that side,
// and tokens are the columns. The input is in the order of
// `gemm/code_order.cuh`, and SwiGLU's output leaves in it.
#pragma once
#include "gemm/code_order.cuh"
#include "gemm/deepgemm/block.cuh"

static_assert(!WIDENS || (TILE_ROWS == 256 && CLUSTER == 1 && SPLIT_K == 1));

// A thread's weight rows are the upper and the lower row of two WGMMAs. They give neighbouring values of the output.
constexpr int OWN_ROWS = 4;
constexpr int OWN_OUTPUTS = RESULT == SWIGLU ? OWN_ROWS / 2 : OWN_ROWS;

template <int TOKENS>
using SwappedSums = float[OWN_ROWS / 2][TOKENS / 2];

// The first of the thread's outputs in the tile.
INLINE int first_output() { return threadIdx.x / 4 * OWN_OUTPUTS; }

// Whether the thread takes the second half of its rows first. Neighbouring quads then meet other banks of shared
// memory.
INLINE bool swaps_halves() { return threadIdx.x / 4 & (RESULT == SWIGLU ? 1 : 2); }

// The tile's row that is the thread's `r`th. Under SWIGLU each gate row is followed by its up row.
INLINE int own_row(int r) {
  r ^= 2 * swaps_halves();
  return RESULT == SWIGLU ? r % 2 * HALF_ROWS + column_at(first_output() + r / 2) : first_output() + r;
}

// The group scales of a thread's rows, straight from memory. A quad holds 16 bytes of each row's, and has asked for the
// next 16.
struct GroupScales {
  static constexpr int K_BLOCKS = 16 / group_scale_bytes(FOUR_BIT_BLOCK_K);

  const u32* words[OWN_ROWS];
  u32 current[OWN_ROWS], next[OWN_ROWS];

  INLINE GroupScales(const GemmParams& gemm, const WorkTile& work) {
    const int columns = gemm.k_blocks * FOUR_BIT_BLOCK_K;
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      const i64 row = work.tokens.expert * gemm.n + min(gemm.weight_row(work.column_tile, own_row(r)), gemm.n - 1);
      words[r] =
          reinterpret_cast<const u32*>(gemm.weight + row * four_bit_row_bytes(columns) + columns / 2) + lane_id() % 4;
      next[r] = *words[r];
    }
  }

  // Called for every k-block, in order.
  INLINE void advance(int k_block, int k_blocks) {
    if (k_block % K_BLOCKS != 0) return;
    const int later = min(k_block + K_BLOCKS, k_blocks - 1) / K_BLOCKS;
    // The assembler puts a plain copy off, and then loads into other registers and at once waits to copy those.
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) current[r] = __shfl_sync(ALL_LANES, next[r], lane_id());
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) next[r] = words[r][4 * later];
  }

  // The scale of this lane's 16 codes.
  INLINE bf16x2 of(int r, int k_block) const {
    const int byte = group_scale_bytes(k_block % K_BLOCKS * FOUR_BIT_BLOCK_K + 16 * (lane_id() % 4));
    return group_scale(__shfl_sync(ALL_LANES, current[r], lane_id() / 4 * 4 + byte / 4),
                       byte % 4 / group_scale_bytes(GROUP_COLUMNS));
  }
};

// The left operands of one WGMMA's rows, for a k-block.
using WidenedRows = u32[FOUR_BIT_BLOCK_K / 16][4];

INLINE void widen_rows(WidenedRows& weights, const uint2 (&codes)[2], const bf16x2 (&scales)[2]) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
#pragma unroll
    for (int pair = 0; pair < FOUR_BIT_BLOCK_K / 8; ++pair) {
      u32& operand = weights[pair / 2][2 * (pair % 2) + side];
      operand = widen_codes(pair < 4 ? codes[side].x : codes[side].y, pair % 4, scales[side]);
      asm volatile("" : "+r"(operand));
    }
  }
}

// Multiplies the tile's first TOKENS. Each half of the rows is widened while the other half's WGMMAs run.
template <int TOKENS>
INLINE void multiply_four_bit(SwappedSums<TOKENS>& sums, const GemmParams& gemm, const WorkTile& work, Stages& stages) {
  const u64 first_input = k_major_descriptor(0) | settled(k_major_descriptor(shared_address(0)));
  GroupScales group_scales(gemm, work);
  WidenedRows weights[2];
  int first_codes[OWN_ROWS];
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) first_codes[r] = swizzled(own_row(r), lane_id() % 4 / 2) + 8 * (lane_id() % 2);
  Stages previous = stages;
  fence_operands(sums[0]), fence_operands(sums[1]);
#pragma unroll 1
  for (int k_block = 0; k_block < gemm.k_blocks; ++k_block, previous = stages, stages.advance()) {
    group_scales.advance(k_block, gemm.k_blocks);
    stages.wait_until_full();
    uint2 codes[2][2];
    bf16x2 scales[2][2];
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      const int in_slot = first_codes[r] ^ k_block % SLOT_K_BLOCKS * WEIGHT_ROW_BYTES;
      codes[r / 2][r % 2] = shared_at<uint2>(stages.codes() + in_slot);
      scales[r / 2][r % 2] = group_scales.of(r, k_block);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      wgmma_wait<1>();
      if (half == 1 && k_block > 0) release(previous);
      widen_rows(weights[half], codes[half], scales[half]);
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < FOUR_BIT_BLOCK_K / 16; ++step) {
        wgmma_bf16(sums[half], weights[half][step], advance_descriptor(first_input, stages.input() + 32 * step), true);
      }
      wgmma_commit();
    }
    if ((k_block + 1) % SLOT_K_BLOCKS == 0 || k_block + 1 == gemm.k_blocks) {
      if (lane_id() == 0) stages.code_slots.empty().arrive();
      stages.code_slots.advance();
    }
    // The assembler runs out of registers if several of these loops leave WGMMAs running.
    if (TOKENS < TILE_TOKENS) wgmma_wait<0>();
  }
  wgmma_wait<0>();
  fence_operands(sums[0]), fence_operands(sums[1]);
  release(previous);
}

// What it needs is loaded before the mainloop, which hides the latency. A warp's stores cover whole sectors.
struct SwappedEpilogue {
  float routing_weights[ceil_div(TILE_TOKENS, 32)];  // of the lane's token in each 32
  float gains[OWN_ROWS], biases[OWN_ROWS];

  INLINE SwappedEpilogue(const GemmParams& gemm, const TokenParams& tokens, const WorkTile& work) {
#pragma unroll
    for (int i = 0; i < ceil_div(TILE_TOKENS, 32); ++i) {
      const int token = 32 * i + lane_id();
      const bool is_needed = (RESULT == SWIGLU || BIASED) && token < work.tokens.count;
      routing_weights[i] = is_needed ? tokens.routing_weight(work.tokens.first + token) : 0.0f;
    }
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      const int row = min(gemm.weight_row(work.column_tile, own_row(r)), gemm.n - 1);
      gains[r] = FOUR_BIT_SUM_GAIN * (HAS_ROW_SCALES ? gemm.weight_scales[work.tokens.expert * gemm.n + row] : 1.0f);
      biases[r] = BIASED ? gemm.bias_of(work.tokens.expert, row) : 0.0f;
    }
  }

  template <int TOKENS>
  INLINE void write(const SwappedSums<TOKENS>& sums, const GemmParams& gemm, const WorkTile& work) const {
    const int column = work.column_tile * (RESULT == SWIGLU ? HALF_ROWS : TILE_ROWS) + first_output();
    const bool is_inside = column < (RESULT == SWIGLU ? gemm.n / 2 : gemm.n);
#pragma unroll
    for (int i = 0; i < TOKENS / 4; ++i) {
      const int token = i / 2 * 8 + 2 * (lane_id() % 4) + i % 2;
      const float weight = __shfl_sync(ALL_LANES, routing_weights[i / 8], token % 32);
      // An expert's down GEMM has an input that is already weighted, so it weighs only its bias.
      float v[OWN_ROWS];
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) {
        v[r] = gains[r] * sums[r / 2][i / 2 * 4 + 2 * (r % 2) + i % 2];
        if (BIASED) v[r] += (RESULT == SWIGLU ? 1.0f : weight) * biases[r];
      }
      if (!is_inside || token >= work.tokens.count) continue;
      const int row = work.tokens.first + token;
      if constexpr (RESULT == SWIGLU) {
        const bf16x2 pair = pack(weight * glu(v[0], v[1]), weight * glu(v[2], v[3]));
        *gemm.output_at<bf16x2>(row, 2 * column) = __byte_perm(pair, 0, swaps_halves() ? 0x1032 : 0x3210);
      } else if constexpr (RESULT == ROWS) {
        const bf16x2 first = pack(v[0], v[1]), second = pack(v[2], v[3]);
        *gemm.output_at<uint2>(row, 2 * column) = swaps_halves() ? uint2{second, first} : uint2{first, second};
      } else {
        *gemm.output_at<float4>(row, 4 * column) =
            swaps_halves() ? float4{v[2], v[3], v[0], v[1]} : float4{v[0], v[1], v[2], v[3]};
      }
    }
  }
};

// An expert's last tile is seldom full, so the MMAs are as narrow as will hold its tokens.
template <int TOKENS = lesser(TILE_TOKENS, 32)>
INLINE void compute_narrowest(const SwappedEpilogue& epilogue, const GemmParams& gemm, const WorkTile& work,
                              Stages& stages) {
  if constexpr (TOKENS < TILE_TOKENS) {
    if (!GROUPED || work.tokens.count > TOKENS) {
      return compute_narrowest<lesser(TOKENS + 32, TILE_TOKENS)>(epilogue, gemm, work, stages);
    }
  }
  SwappedSums<TOKENS> sums = {};
  multiply_four_bit<TOKENS>(sums, gemm, work, stages);
  epilogue.write<TOKENS>(sums, gemm, work);
}

INLINE void compute_four_bit(const GemmParams& gemm, const TokenParams& tokens, Stages stages) {
  pdl_wait();
  for_each_work_tile(gemm, tokens, [&](const WorkTile& work) {
    compute_narrowest(SwappedEpilogue(gemm, tokens, work), gemm, work, stages);
  });
}
