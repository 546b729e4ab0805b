// The first hop of `all_reduce_add_norm.cu`: each rank gets the sums of its share of the tokens, and adds and norms
// only those. The whole grid must be resident.
// Constants: SHARES_CARD, and those of `rank_sums.cuh`.
#include "comm/rank_sums.cuh"
#include "comm/shares.cuh"

// The tokens that a block reads at once. A single term is too few bytes to keep memory busy.
constexpr int TOGETHER = TERMS == 1 ? 4 : 1;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    reduce_scatter_add_norm(StridedRows terms, const int* places, float scale, StridedRows residual,
                            int starts_residual, const float* weight, float epsilon, StridedRows out, Fp8RowsParams fp8,
                            const __grid_constant__ Shares shares, const __grid_constant__ PeerBuffers peers) {
  if (!SHARES_CARD) pdl_launch_dependents();
  pdl_wait();
  const int rank = peers.rank;
  const auto receiver = [&](int index) { return (rank + 1 + index) % RANKS; };
  for (int first = blockIdx.x * TOGETHER; first < shares.count * RANKS; first += gridDim.x * TOGETHER) {
    Row rows[TOGETHER];
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      sum_terms(terms, places, max(shares.row(receiver(first + i), (first + i) / RANKS), 0), rows[i]);
    }
#pragma unroll
    for (int i = 0; i < TOGETHER; ++i) {
      const int index = (first + i) / RANKS;
      if (index < shares.count) send_row(peers, receiver(first + i), index * RANKS + rank, rows[i]);
    }
  }

  AddNorm norm{scale, residual, starts_residual, epsilon, out, fp8};
  load_weights(weight, norm.weights);
  for (int index = blockIdx.x; index < shares.count; index += gridDim.x) {
    const int token = shares.row(rank, index);
    norm.load_residual(token);
    Row sums;
    sum_ranks(peers, index * RANKS, sums);
    if (token >= 0) norm.finish(token, sums);
    __syncthreads();
  }
}
