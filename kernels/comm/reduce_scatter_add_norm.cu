// The first hop of `all_reduce_add_norm.cu`: each rank gets the sums of its share of the tokens, and adds and norms
// only those. The whole grid must be resident.
// Constants: SHARES_CARD, and those of `rank_sums.cuh`.
#include "comm/rank_sums.cuh"
#include "comm/shares.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    reduce_scatter_add_norm(StridedRows terms, const int* places, float scale, StridedRows residual,
                            int starts_residual, const float* weight, float epsilon, StridedRows out, Fp8RowsParams fp8,
                            const __grid_constant__ Shares shares, const __grid_constant__ PeerBuffers peers) {
  if (!SHARES_CARD) pdl_launch_dependents();
  pdl_wait();
  const int rank = peers.rank;
  Row sums;
  for (int index = blockIdx.x; index < shares.count * RANKS; index += gridDim.x) {
    const int to = (rank + 1 + index) % RANKS;
    sum_terms(terms, places, max(shares.row(to, index / RANKS), 0), sums);
    send_row(peers, to, index / RANKS * RANKS + rank, sums);
  }

  AddNorm norm{scale, residual, starts_residual, epsilon, out, fp8};
  load_weights(weight, norm.weights);
  for (int index = blockIdx.x; index < shares.count; index += gridDim.x) {
    const int token = shares.row(rank, index);
    norm.load_residual(token);
    sum_ranks(peers, index * RANKS, sums);
    if (token >= 0) norm.finish(token, sums);
    __syncthreads();
  }
}
