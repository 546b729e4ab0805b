// The split-KV combine of MLA decode, fused with the GEMM by each head's W_UV. Constants: HEADS, WARPS, TERMS;
// RANKS, if the partial results are those of `mla_merge_own.cu` on that many, and else zero.
//
// `kv_b_proj` is [head, QK_NOPE_HEAD_DIM + V_HEAD_DIM, KV_LORA_RANK]. A block makes OUTPUTS values (x) of one head (y),
// for a few rows at a time (z): as many as leave `spread` threads for each piece. A warp then takes eight outputs and
// one of the TERMS parts of their sums.
#include "attention/merge.cuh"
#include "common/pdl.cuh"
#include "common/mma.cuh"

constexpr int THREADS = 32 * WARPS;
constexpr int PIECES = KV_LORA_RANK / PIECE;
constexpr int MOST_ROWS = THREADS / PIECES;
constexpr int RUNS = KV_LORA_RANK / RUN / TERMS;
constexpr int OUTPUTS = 8 * WARPS / TERMS;
// The runs of weights that stay in registers. Any others are read again from L1 for each pass over rows.
constexpr int KEPT_RUNS = 4;
// Sixteen warps get the 72 registers that 896 threads would. Those hold one more partial result, and keep a second
// block off the SM, which would double the time of both.
constexpr int BOUND_THREADS = WARPS == 16 ? 896 : THREADS;
constexpr int IN_FLIGHT = WARPS == 16 ? 4 : 3;
static_assert(MOST_ROWS <= 16, "the rows of one MMA");

extern "C" __global__ void __launch_bounds__(BOUND_THREADS, 1024 / BOUND_THREADS)
    mla_merge(BatchParams batch, SplitKvParams split_kv, const bf16* kv_b_proj, StridedRows output, Spread spread) {
  __shared__ uint4 merged[MOST_ROWS][PIECES + 4];
  __shared__ float2 terms[TERMS][MOST_ROWS][OUTPUTS / 2 + 4];
  pdl_launch_dependents();
  const int head = blockIdx.y;
  const int g = lane_id() / 4, t = lane_id() % 4;
  const int term = threadIdx.x / 32 % TERMS;
  const int eight = threadIdx.x / 32 / TERMS;
  const bf16* w_uv =
      kv_b_proj +
      (head * (QK_NOPE_HEAD_DIM + V_HEAD_DIM) + QK_NOPE_HEAD_DIM + blockIdx.x * OUTPUTS + 8 * eight + g) * KV_LORA_RANK;
  uint4 weights[RUNS];
  const auto load_weights = [&](int run) { weights[run] = load_piece(w_uv, 4 * (term * RUNS + run) + t); };
#pragma unroll
  for (int run = 0; run < KEPT_RUNS; ++run) load_weights(run);

  const int rows = MOST_ROWS * spread.stride() / 32;
  const int own_row = spread.piece_of(threadIdx.x) / PIECES;
  const int piece = spread.piece_of(threadIdx.x) % PIECES;
  const int split_size = RANKS ? 0 : split_tiles(split_kv, tiles_before(batch, batch.decodes));
  int start = 0;
  for (int first_row = blockIdx.z * rows; first_row < batch.decodes; first_row += gridDim.z * rows) {
    // Each pass counts on from the last, or a sparse prefill's thousand rows would each count all before them.
    const int merged_row = first_row + own_row;
    if (!RANKS)
      start += tiles_before(batch, min(merged_row, batch.decodes), max(merged_row - int(gridDim.z) * rows, 0));
    const RowPartials partials =
        RANKS ? RowPartials(batch, merged_row, RANKS) : RowPartials(batch, split_kv, split_size, merged_row, start);
    pdl_wait();
    const uint4 own = merge_piece<HEADS, KV_LORA_RANK, IN_FLIGHT, (RANKS > 0)>(split_kv, partials, head, piece, spread);
    if (spread.rank() == 0) merged[own_row][piece] = own;
#pragma unroll
    for (int run = KEPT_RUNS; run < RUNS; ++run) load_weights(run);
    __syncthreads();

    float sums[2][4] = {};
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const auto latent = [&](int row) { return merged[min(row, rows - 1)][4 * (term * RUNS + run) + t]; };
      u32 operands[2][4];
      set_a_fragments(operands, latent(g), MOST_ROWS > 8 ? latent(g + 8) : uint4{});
      mma_bf16(sums[0], operands[0], weights[run].x, weights[run].y);
      mma_bf16(sums[1], operands[1], weights[run].z, weights[run].w);
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float2 pair = {sums[0][i] + sums[1][i], sums[0][i + 1] + sums[1][i + 1]};
      if (g + 4 * i < MOST_ROWS) terms[term][g + 4 * i][4 * eight + t] = pair;
    }
    __syncthreads();

    const int row = threadIdx.x / (OUTPUTS / 2);
    const int pair = threadIdx.x % (OUTPUTS / 2);
    if (row >= min(rows, batch.decodes - first_row)) continue;
    float2 sum = {};
#pragma unroll
    for (int i = 0; i < TERMS; ++i) sum = {sum.x + terms[i][row][pair].x, sum.y + terms[i][row][pair].y};
    reinterpret_cast<bf16x2*>(output[first_row + row] + head * V_HEAD_DIM + blockIdx.x * OUTPUTS)[pair] =
        pack(sum.x, sum.y);
  }
}
