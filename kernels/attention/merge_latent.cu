// Joins `decode_latent`'s parts, and multiplies by each head's value weights. Constants: HEADS, OUTPUTS.
//
// `expanders` is [head, PLAIN + VALUE, LATENT]. A block makes OUTPUTS values (x) of one head (y), for a few rows at a
// time (z): as many as leave `spread` threads for each piece. Its warps then divide the latent among them.
#include "attention/merge.cuh"
#include "common/launch.cuh"
#include "common/mma.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, PIECES = LATENT / PIECE, MOST_ROWS = THREADS / PIECES;
constexpr int RUNS = LATENT / RUN / WARPS;

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    merge_latent(Step step, Parts parts, const bf16* expanders, Rows output, int spread) {
  extern __shared__ uint4 weights[][RUNS][THREADS];  // each thread's own, for every eight outputs
  __shared__ uint4 merged[MOST_ROWS][PIECES + 4];
  __shared__ float2 terms[WARPS][OUTPUTS][MOST_ROWS / 2];
  let_next_start();
  const int head = blockIdx.y, first_output = blockIdx.x * OUTPUTS, warp = warp_id();
  const int g = lane_id() / 4, t = lane_id() % 4;
#pragma unroll
  for (int i = 0; i < OUTPUTS / 8 * RUNS; ++i) {
    const int row = head * (PLAIN + VALUE) + PLAIN + first_output + i / RUNS * 8 + g;
    const bf16* from = expanders + row * LATENT + (warp * RUNS + i % RUNS) * RUN + PIECE * t;
    copy_async(shared_address(&weights[i / RUNS][i % RUNS][threadIdx.x]), from);
  }
  commit_copies();

  const int rows = MOST_ROWS / spread, own_row = threadIdx.x / spread / PIECES, piece = threadIdx.x / spread % PIECES;
  const int share_size = share_tiles(parts, tiles_before(step, step.decodes));
  for (int first_row = blockIdx.z * rows; first_row < step.decodes; first_row += gridDim.z * rows) {
    const RowParts row_parts(step, share_size, first_row + own_row);
    wait_for_copies<0>();
    wait_for_inputs();
    merged[own_row][piece] = merge_piece<HEADS, LATENT>(parts, row_parts, head, piece, spread);
    __syncthreads();

    float sums[OUTPUTS / 16][4] = {};
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const uint4 latent = merged[min(g, rows - 1)][4 * (warp * RUNS + run) + t];
#pragma unroll
      for (int i = 0; i < OUTPUTS / 16; ++i) {
        u32 operands[2][4];
        set_operands(operands, weights[2 * i][run][threadIdx.x], weights[2 * i + 1][run][threadIdx.x]);
        mma_bf16(sums[i], operands[0], latent.x, latent.y);
        mma_bf16(sums[i], operands[1], latent.z, latent.w);
      }
    }
#pragma unroll
    for (int i = 0; i < OUTPUTS / 8; ++i) {
      if (t < MOST_ROWS / 2) terms[warp][8 * i + g][t] = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
    }
    __syncthreads();

    for (int i = threadIdx.x; i < OUTPUTS * min(rows, step.decodes - first_row); i += THREADS) {
      float sum = 0.0f;
#pragma unroll
      for (int from = 0; from < WARPS; ++from) sum += reinterpret_cast<float*>(terms[from][i % OUTPUTS])[i / OUTPUTS];
      output[first_row + i / OUTPUTS][head * VALUE + first_output + i % OUTPUTS] = to_bf16(sum);
    }
  }
}
