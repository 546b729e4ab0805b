// An all-reduce over peer memory, fused with the residual add and RMSNorm of `norm/add_norm.cu`.
//
// One-shot, for few tokens: every rank sends its rows to all, which takes one hop. TWO_SHOT, for many: rank `token %
// RANKS` sums a token and sends the result to all, which takes two hops and the fewest bytes; the whole grid must be
// resident.
// Constants: TWO_SHOT, SHARES_CARD, and those of `rank_sums.cuh`.
#include "comm/rank_sums.cuh"

// Takes `count` tokens from `first_token` on.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    all_reduce_add_norm(StridedRows terms, const int* places, float scale, StridedRows residual, int starts_residual,
                        const float* weight, float epsilon, StridedRows out, Fp8RowsParams fp8,
                        const __grid_constant__ PeerBuffers peers, int first_token, int count) {
  // Kernels that started early would hold the SMs that the awaited rank needs.
  if (!SHARES_CARD) pdl_launch_dependents();
  AddNorm norm{scale, residual, starts_residual, epsilon, out, fp8};
  load_weights(weight, norm.weights);
  pdl_wait();

  const int rank = peers.rank;
  Row sums;
  if constexpr (TWO_SHOT) {
    const int results = ceil_div(count, RANKS) * RANKS;
    for (int index = blockIdx.x; index < count; index += gridDim.x) {
      sum_terms(terms, places, first_token + index, sums);
      send_row(peers, index % RANKS, index / RANKS * RANKS + rank, sums);
    }
    for (int first = blockIdx.x * RANKS; first + rank < count; first += gridDim.x * RANKS) {
      sum_ranks(peers, first, sums);
#pragma unroll
      for (int i = 1; i <= RANKS; ++i) send_row(peers, (rank + i) % RANKS, results + first + rank, sums);
    }
    for (int index = blockIdx.x; index < count; index += gridDim.x) {
      norm.load_residual(first_token + index);
      peers.receive(sums, [&](int chunk) { return place(results + index, chunk); });
      norm.finish(first_token + index, sums);
      __syncthreads();
    }
  } else {
    // A block for each token and receiver, since one SM sends slowly. The last one, which sends to itself, goes on.
    const int index = blockIdx.x;
    sum_terms(terms, places, first_token + index, sums);
    send_row(peers, (rank + 1 + blockIdx.y) % RANKS, index * RANKS + rank, sums);
    if (blockIdx.y != RANKS - 1) return;
    norm.load_residual(first_token + index);
    sum_ranks(peers, index * RANKS, sums);
    norm.finish(first_token + index, sums);
  }
}
