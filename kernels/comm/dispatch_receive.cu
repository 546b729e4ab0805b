// The second half of an MoE dispatch: unpacks every rank's tokens into their gathered rows, from this rank's inbox or
// from what NCCL has put in `outboxes`. A token that was not sent here gets the position of padding, and no values.
// Constants: those of `dispatch.cuh`.
//
// No later kernel starts early, since a peer may be later than that kernel's own waits allow.
#include "comm/dispatch.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    dispatch_receive(TokenRows gathered, int* positions, const uint4* outboxes, const __grid_constant__ Piece piece,
                     const __grid_constant__ PeerBuffers peers) {
  __shared__ bool has_body;
  pdl_wait();
  const auto receive = [&](auto& values, auto place) {
    if constexpr (PEERS) {
      peers.receive(values, place);
    } else {
#pragma unroll
      for (int i = 0; i < sizeof(values) / sizeof(uint4); ++i) values[i] = outboxes[max(place(i), 0)];
    }
  };
  for (int row = blockIdx.x; row < piece.total(); row += gridDim.x) {
    const int owner = piece.owner_of(row);
    const int header = header_place(piece, owner, row - piece.starts[owner]);
    if (threadIdx.x == 0) {
      uint4 holders[1];
      receive(holders, [&](int) { return header; });
      has_body = holders[0].x >> (PEERS ? piece.rank : 0) & 1;
      positions[row] = has_body ? 0 : -1;
    }
    __syncthreads();
    if (has_body) {
      uint4 body[THREAD_PLACES];
      receive(body, [&](int turn) { return body_index(turn) < 0 ? -1 : header + 1 + body_index(turn); });
#pragma unroll
      for (int turn = 0; turn < THREAD_PLACES; ++turn) {
        if (body_index(turn) >= 0) gathered.store(row, body_index(turn), body[turn]);
      }
    }
    __syncthreads();
  }
  await_greetings(peers);
}
