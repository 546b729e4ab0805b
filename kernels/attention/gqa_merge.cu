// The split-KV combine of GQA decode: merges the partial results of `gqa_decode.cu` by their LSE.
// Constants: HEADS, HEAD_DIM, SINKS.
// Blocks along x share a row (y), with `spread` threads for each of its pieces.
#include "attention/merge.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void gqa_merge(BatchParams batch, SplitKvParams split_kv, StridedRows output, int spread,
                                     const float* sinks) {
  constexpr int HEAD_PIECES = HEAD_DIM / PIECE;
  constexpr int PIECES = HEADS * HEAD_PIECES;
  pdl_launch_dependents();
  const int row = blockIdx.y;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int piece = min(thread / spread, PIECES - 1);
  const bool stores = thread == piece * spread;
  const RowPartials partials(batch, split_kv, split_tiles(split_kv, tiles_before(batch, batch.decodes)), row);
  pdl_wait();
  const uint4 merged = merge_piece<HEADS, HEAD_DIM, 5>(split_kv, partials, piece / HEAD_PIECES, piece % HEAD_PIECES,
                                                       spread, SINKS ? sinks : nullptr);
  if (stores) store_piece(output[row], piece, merged);
}
