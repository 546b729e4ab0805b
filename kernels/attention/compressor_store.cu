// Keeps each token's CHANNELS values and then its gates in the window's pages, for `compress.cu`. A block takes a row.
// Constant: CHANNELS.
#include "attention/batch.cuh"
#include "attention/paged_plane.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void compressor_store(BatchParams batch, StridedRows values, StridedRows gates, u8* pages,
                                            PagedPlane pending) {
  pdl_launch_dependents();
  const int row = blockIdx.x;
  const int position = batch.positions[row];
  pdl_wait();
  if (position < 0) return;
  bf16* plane = reinterpret_cast<bf16*>(pages + i64(pending.start(batch.slots[row], position)) * KIB);
  bf16* kept = plane + position % PAGE_TOKENS * 2 * CHANNELS;
  for (int piece = threadIdx.x; piece < CHANNELS / PIECE; piece += blockDim.x) {
    store_piece(kept, piece, load_piece(values[row], piece));
    store_piece(kept + CHANNELS, piece, load_piece(gates[row], piece));
  }
}
