// Readies the decode rows for `decode_latent`. Constant: HEADS.
//
// absorbed [row, head, LATENT + ROTARY] is the plain query times the head's key weights, `absorbers` [head, LATENT,
// PLAIN], and then the rotated query. A block takes ROWS rows (z) of one head (y): 64 outputs (x), or, the last along
// x, the rotation. One more head's worth of blocks puts the rows in the cache.
#include "attention/mla.cuh"
#include "common/mma.cuh"

constexpr int WARPS = 4, ROWS = 32, SLICES = LATENT / (16 * WARPS);
static_assert(SLICES * WARPS >= ROWS, "a warp stores one row");

struct HeadRows {
  Rows queries, absorbed;
  int first, end;
};

INLINE void rotate_queries(const Step& step, const HeadRows& rows) {
  const int piece = threadIdx.x % 8;
  for (int row = rows.first + threadIdx.x / 8; row < rows.end; row += 4 * WARPS) {
    Turns<4> sequences;
    sequences.load(step.rotations + i64(row) * (ROTARY / 2), 4 * piece);
    pdl_wait();
    store_piece(rows.absorbed[row] + LATENT, piece,
                rotate_neighbours(load_piece(rows.queries[row] + PLAIN, piece), sequences));
  }
}

// A warp's 16 outputs. Its two products take them in the order that leaves each lane four in a row.
INLINE void absorb_queries(const HeadRows& rows, const bf16* absorber, int first_output) {
  const int g = lane_id() / 4, t = lane_id() % 4;
  uint4 weights[2][PLAIN / RUN];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bf16* row = absorber + (first_output + g / 2 * 4 + 2 * i + g % 2) * PLAIN;
#pragma unroll
    for (int run = 0; run < PLAIN / RUN; ++run) weights[i][run] = load_piece(row, 4 * run + t);
  }
  pdl_wait();

#pragma unroll 1
  for (int upper = rows.first + g; upper - g < rows.end; upper += 16) {
    const auto piece = [&](int row, int run) {
      return row < rows.end ? load_piece(rows.queries[row], 4 * run + t) : uint4{};
    };
    u32 query[PLAIN / 16][4];
#pragma unroll
    for (int run = 0; run < PLAIN / RUN; ++run) set_operands(query + 2 * run, piece(upper, run), piece(upper + 8, run));
    float sums[2][4] = {};
#pragma unroll
    for (int run = 0; run < PLAIN / RUN; ++run) {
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
    mla_absorb(Step step, NewLatents latents, u8* cache, Rows queries, const bf16* absorbers, bf16* absorbed) {
  pdl_launch_dependents();
  const int head = blockIdx.y, warp = blockIdx.x * WARPS + warp_id(), first_row = blockIdx.z * ROWS;
  const HeadRows rows{{queries.start + head * (PLAIN + ROTARY), queries.stride},
                      {absorbed + head * (LATENT + ROTARY), HEADS * (LATENT + ROTARY)},
                      first_row,
                      min(first_row + ROWS, step.decodes)};
  if (head == HEADS) {
    if (first_row + warp < rows.end) store_latent_row(step, latents, cache, first_row + warp, 0);
  } else if (blockIdx.x == SLICES) {
    rotate_queries(step, rows);
  } else {
    absorb_queries(rows, absorbers + head * LATENT * PLAIN, 16 * warp);
  }
}
