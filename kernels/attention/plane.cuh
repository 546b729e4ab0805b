// How keys and values lie in memory. A page is a list of *planes*, each 64 tokens of WIDTH values, stored just as the
// tensor cores read them from shared memory, so that loading one is a plain copy.
//
// A *piece* is 8 values. Eight tokens by eight pieces make a 1,024-byte atom, swizzled as WGMMA wants. Atoms go across
// the width first, so any eight tokens are contiguous.
//
// A *run* is 4 pieces, whose 4 x 4 pairs of values are stored transposed. A lane of a quad takes one pair from each
// stored piece, so it meets one whole piece of the original order: queries load, and results store, 16 bytes a lane.
#pragma once
#include "common/memory.cuh"
#include "common/warp.cuh"

constexpr int PAGE_TOKENS = 64;
constexpr int PIECE = 8;
constexpr int RUN = 32;
constexpr int ATOM_BYTES = 1024;

// MLA's sizes, under their names in DeepSeek's config.json. QK_NOPE_HEAD_DIM and V_HEAD_DIM differ between models, so
// the kernels that meet `kv_b_proj` take them as constants.
constexpr int KV_LORA_RANK = 512;
constexpr int QK_ROPE_HEAD_DIM = 64;
constexpr int INDEX_HEAD_DIM = 128;

// The size of a bf16 plane of `tokens` tokens. For a multiple of eight, it is also where that token starts.
constexpr int plane_bytes(int width, int tokens = PAGE_TOKENS) { return tokens * width * 2; }

template <int WIDTH>
INLINE u32 piece_offset(u32 token, u32 piece) {
  return plane_bytes(WIDTH, token / 8 * 8) + piece / 8 * ATOM_BYTES + token % 8 * 128 + (piece ^ token) % 8 * 16;
}

INLINE uint4 load_piece(const bf16* row, int piece) { return reinterpret_cast<const uint4*>(row)[piece]; }
INLINE void store_piece(bf16* row, int piece, uint4 values) { reinterpret_cast<uint4*>(row)[piece] = values; }

// Transposes a run, of which each lane of a quad holds a piece, into the stored order.
INLINE uint4 stored_order(uint4 piece) {
  const auto trade = [](u32& low, u32& high, int distance) {
    const bool upper = lane_id() & distance;
    const u32 received = __shfl_xor_sync(ALL_LANES, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  trade(piece.x, piece.y, 1);
  trade(piece.z, piece.w, 1);
  trade(piece.x, piece.z, 2);
  trade(piece.y, piece.w, 2);
  return piece;
}

// The two A fragments that meet a stored run, from this lane's piece of its upper and of its lower row.
INLINE void set_a_fragments(u32 (*operands)[4], uint4 upper, uint4 lower) {
  operands[0][0] = upper.x, operands[0][1] = lower.x, operands[0][2] = upper.y, operands[0][3] = lower.y;
  operands[1][0] = upper.z, operands[1][1] = lower.z, operands[1][2] = upper.w, operands[1][3] = lower.w;
}

// THREADS threads copy BYTES contiguous bytes to shared memory.
template <int BYTES, int THREADS>
INLINE void copy_together(u32 to, const u8* from) {
  static_assert(BYTES % (16 * THREADS) == 0);
  const int own = threadIdx.x % THREADS * 16;
#pragma unroll
  for (int at = 0; at < BYTES; at += 16 * THREADS) cp_async(to + own + at, from + own + at);
}
