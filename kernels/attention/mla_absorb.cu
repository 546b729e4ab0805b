// MLA's weight absorption for the decode rows, fused with RoPE and the append to the KV cache. Constant: HEADS.
//
// `absorbed` [row, head, KV_LORA_RANK + QK_ROPE_HEAD_DIM] is q_nope times the head's W_UK, and then q_rope after RoPE.
// `w_uk_t` is [head, KV_LORA_RANK, QK_NOPE_HEAD_DIM]. A block takes ROWS rows (z) of one head (y): 64 outputs (x), or
// RoPE if it is the last along x. One more head's worth of blocks appends the rows to the KV cache.
#include "attention/mla.cuh"
#include "common/mma.cuh"

constexpr int WARPS = 4;
constexpr int ROWS = 32;
constexpr int SLICES = KV_LORA_RANK / (16 * WARPS);
static_assert(SLICES * WARPS >= ROWS, "a warp stores one row");

struct HeadRows {
  StridedRows queries, absorbed;
  int first, end;
};

INLINE void rotate_queries(const BatchParams& batch, const HeadRows& rows) {
  const int piece = threadIdx.x % 8;
  for (int row = rows.first + threadIdx.x / 8; row < rows.end; row += 4 * WARPS) {
    CosSin<4> cos_sin;
    cos_sin.load(batch.rotations + i64(row) * (QK_ROPE_HEAD_DIM / 2), 4 * piece);
    pdl_wait();
    store_piece(rows.absorbed[row] + KV_LORA_RANK, piece,
                rotate_interleaved(load_piece(rows.queries[row] + QK_NOPE_HEAD_DIM, piece), cos_sin));
  }
}

// A warp's 16 outputs. Its two MMAs take them in the order that leaves each lane four in a row.
INLINE void absorb_queries(const HeadRows& rows, const bf16* w_uk_t, int first_output) {
  const int g = lane_id() / 4, t = lane_id() % 4;
  uint4 weights[2][QK_NOPE_HEAD_DIM / RUN];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bf16* row = w_uk_t + (first_output + g / 2 * 4 + 2 * i + g % 2) * QK_NOPE_HEAD_DIM;
#pragma unroll
    for (int run = 0; run < QK_NOPE_HEAD_DIM / RUN; ++run) weights[i][run] = load_piece(row, 4 * run + t);
  }
  pdl_wait();
  pdl_launch_dependents();

#pragma unroll 1
  for (int upper = rows.first + g; upper - g < rows.end; upper += 16) {
    const auto piece = [&](int row, int run) {
      return row < rows.end ? load_piece(rows.queries[row], 4 * run + t) : uint4{};
    };
    u32 query[QK_NOPE_HEAD_DIM / 16][4];
#pragma unroll
    for (int run = 0; run < QK_NOPE_HEAD_DIM / RUN; ++run)
      set_a_fragments(query + 2 * run, piece(upper, run), piece(upper + 8, run));
    float sums[2][4] = {};
#pragma unroll
    for (int run = 0; run < QK_NOPE_HEAD_DIM / RUN; ++run) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        mma_bf16(sums[i], query[2 * run], weights[i][run].x, weights[i][run].y);
        mma_bf16(sums[i], query[2 * run + 1], weights[i][run].z, weights[i][run].w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const int row = upper + 4 * i;
      const uint2 four = {pack(sums[0][i], sums[0][i + 1]), pack(sums[1][i], sums[1][i + 1])};
      if (row < rows.end) reinterpret_cast<uint2*>(rows.absorbed[row] + first_output)[t] = four;
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    mla_absorb(BatchParams batch, MlaAppendParams latents, u8* cache, StridedRows queries, const bf16* w_uk_t,
               bf16* absorbed, int follows_indexer) {
  if (!follows_indexer || batch.decodes > EARLY_GATHER_ROWS) pdl_launch_dependents();
  const int head = blockIdx.y;
  const int warp = blockIdx.x * WARPS + warp_id();
  const int first_row = blockIdx.z * ROWS;
  const HeadRows rows{{queries.start + head * (QK_NOPE_HEAD_DIM + QK_ROPE_HEAD_DIM), queries.stride},
                      {absorbed + head * (KV_LORA_RANK + QK_ROPE_HEAD_DIM), HEADS * (KV_LORA_RANK + QK_ROPE_HEAD_DIM)},
                      first_row,
                      min(first_row + ROWS, batch.decodes)};
  if (head == HEADS) {
    if (first_row + warp < rows.end) store_latent_row(batch, latents, cache, first_row + warp, 0);
  } else if (blockIdx.x == SLICES) {
    rotate_queries(batch, rows);
  } else {
    absorb_queries(rows, w_uk_t + head * KV_LORA_RANK * QK_NOPE_HEAD_DIM, 16 * warp);
  }
}
