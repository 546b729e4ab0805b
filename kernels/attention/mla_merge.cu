// Joins `decode_latent`'s parts, and multiplies by each head's value weights. Constants: HEADS, WARPS.
//
// `expanders` is [head, PLAIN + VALUE, LATENT]. A block makes OUTPUTS values (x) of one head (y), for a few rows at a
// time (z): as many as leave `spread` threads for each piece. A warp then takes eight outputs and a quarter of the sum.
#include "attention/merge.cuh"
#include "common/pdl.cuh"
#include "common/mma.cuh"

constexpr int THREADS = 32 * WARPS, PIECES = LATENT / PIECE, MOST_ROWS = THREADS / PIECES;
constexpr int TERMS = 4, RUNS = LATENT / RUN / TERMS, OUTPUTS = 8 * WARPS / TERMS;
static_assert(MOST_ROWS <= 16, "the rows of one product");

extern "C" __global__ void __launch_bounds__(THREADS, 32 / WARPS)
    mla_merge(Step step, Parts parts, const bf16* expanders, Rows output, int spread) {
  __shared__ uint4 merged[MOST_ROWS][PIECES + 4];
  __shared__ float2 terms[TERMS][MOST_ROWS][OUTPUTS / 2 + 4];
  pdl_launch_dependents();
  const int head = blockIdx.y, g = lane_id() / 4, t = lane_id() % 4;
  const int term = threadIdx.x / 32 % TERMS, eight = threadIdx.x / 32 / TERMS;
  const bf16* expander = expanders + (head * (PLAIN + VALUE) + PLAIN + blockIdx.x * OUTPUTS + 8 * eight + g) * LATENT;
  uint4 weights[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) weights[run] = load_piece(expander, 4 * (term * RUNS + run) + t);

  const int rows = MOST_ROWS / spread, own_row = threadIdx.x / spread / PIECES, piece = threadIdx.x / spread % PIECES;
  const int share_size = share_tiles(parts, tiles_before(step, step.decodes));
  for (int first_row = blockIdx.z * rows; first_row < step.decodes; first_row += gridDim.z * rows) {
    const RowParts row_parts(step, parts, share_size, first_row + own_row);
    pdl_wait();
    const uint4 own = merge_piece<HEADS, LATENT, 3>(parts, row_parts, head, piece, spread);
    if ((threadIdx.x & spread - 1) == 0) merged[own_row][piece] = own;
    __syncthreads();

    float sums[2][4] = {};
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const auto latent = [&](int row) { return merged[min(row, rows - 1)][4 * (term * RUNS + run) + t]; };
      u32 operands[2][4];
      set_operands(operands, latent(g), MOST_ROWS > 8 ? latent(g + 8) : uint4{});
      mma_bf16(sums[0], operands[0], weights[run].x, weights[run].y);
      mma_bf16(sums[1], operands[1], weights[run].z, weights[run].w);
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float2 pair = {sums[0][i] + sums[1][i], sums[0][i + 1] + sums[1][i + 1]};
      if (g + 4 * i < MOST_ROWS) terms[term][g + 4 * i][4 * eight + t] = pair;
    }
    __syncthreads();

    const int row = threadIdx.x / (OUTPUTS / 2), pair = threadIdx.x % (OUTPUTS / 2);
    if (row >= min(rows, step.decodes - first_row)) continue;
    float2 sum = {};
#pragma unroll
    for (int i = 0; i < TERMS; ++i) sum = {sum.x + terms[i][row][pair].x, sum.y + terms[i][row][pair].y};
    reinterpret_cast<bf16x2*>(output[first_row + row] + head * VALUE + blockIdx.x * OUTPUTS)[pair] = pack(sum.x, sum.y);
  }
}
