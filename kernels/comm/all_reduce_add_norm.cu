// An all-reduce over peer memory, fused with the residual add and RMSNorm of `norm/add_norm.cu`. Each rank's terms are
// added up and rounded to bf16, and the ranks' rows are added in rank order and rounded again, so all ranks get the
// same bits at every size.
//
// One-shot, for few tokens: every rank sends its rows to all, which takes one hop. TWO_SHOT, for many: rank `token %
// RANKS` sums a token and sends the result to all, which takes two hops and the fewest bytes; the whole grid must be
// resident.
// Constants: RANKS, TWO_SHOT, SHARES_CARD, and those of `add_norm.cu`.
#include "comm/inbox.cuh"
#include "norm/terms.cuh"

constexpr int ROW_PLACES = WIDTH / 8;

using Row = uint4[CHUNKS];

INLINE int place(int row, int chunk) { return column(chunk) < WIDTH ? row * ROW_PLACES + column(chunk) / 8 : -1; }

// Adds chunks in f32, in the order given, and rounds the sum to bf16.
template <int COUNT>
INLINE uint4 sum(const uint4* terms) {
  float sums[8] = {};
#pragma unroll
  for (int term = 0; term < COUNT; ++term) add_scaled(sums, 1.0f, terms[term]);
  return pack(sums);
}

INLINE void sum_terms(const StridedRows& terms, const int* places, int token, Row& sums) {
  const Terms added(terms, places, token);
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    float values[8] = {};
    added.add_to(values, chunk, 1.0f);
    sums[chunk] = pack(values);
  }
}

INLINE void send_row(const PeerBuffers& peers, int to, int row, const Row& values) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    if (place(row, chunk) >= 0) peers.send(to, place(row, chunk), values[chunk]);
  }
}

// Receives and adds the inbox's RANKS rows from `first` on.
INLINE void sum_ranks(const PeerBuffers& peers, int first, Row& sums) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    uint4 parts[RANKS];
    peers.receive(parts, [&](int rank) { return place(first + rank, chunk); });
    sums[chunk] = sum<RANKS>(parts);
  }
}

// Takes `count` tokens from `first_token` on.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    all_reduce_add_norm(StridedRows terms, const int* places, float scale, StridedRows residual, int starts_residual,
                        const float* weight, float epsilon, StridedRows out, Fp8RowsParams fp8,
                        const __grid_constant__ PeerBuffers peers, int first_token, int count) {
  __shared__ float warp_squares[THREADS / 32];
  // Kernels that started early would hold the SMs that the awaited rank needs.
  if (!SHARES_CARD) pdl_launch_dependents();
  uint4 weights[CHUNKS][2];
  load_weights(weight, weights);
  pdl_wait();

  const int rank = peers.rank;
  Row old, sums;
  const auto load_residual = [&](int index) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      old[chunk] = residual.load(starts_residual ? -1 : first_token + index, chunk);
    }
  };
  const auto finish = [&](int index) {
    float values[CHUNKS][8];
    float squares = 0.0f;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      unpack(old[chunk], values[chunk]);
      add_scaled(values[chunk], scale, sums[chunk]);
      add_squares(squares, values[chunk]);
    }
    norm_and_store(values, squares, weights, epsilon, first_token + index, residual, out, fp8, warp_squares);
  };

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
      load_residual(index);
      peers.receive(sums, [&](int chunk) { return place(results + index, chunk); });
      finish(index);
      __syncthreads();
    }
  } else {
    // A block for each token and receiver, since one SM sends slowly. The last one, which sends to itself, goes on.
    const int index = blockIdx.x;
    sum_terms(terms, places, first_token + index, sums);
    send_row(peers, (rank + 1 + blockIdx.y) % RANKS, index * RANKS + rank, sums);
    if (blockIdx.y != RANKS - 1) return;
    load_residual(index);
    sum_ranks(peers, index * RANKS, sums);
    finish(index);
  }
}
