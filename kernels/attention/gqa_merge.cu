// Joins `decode_grouped`'s parts into the output. Constants: HEADS, HEAD_DIM.
// Blocks along x share a row (y), with `spread` threads for each of its pieces.
#include "attention/merge.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void gqa_merge(Step step, Parts parts, Rows output, int spread) {
  constexpr int HEAD_PIECES = HEAD_DIM / PIECE, PIECES = HEADS * HEAD_PIECES;
  pdl_launch_dependents();
  const int row = blockIdx.y, thread = blockIdx.x * blockDim.x + threadIdx.x, piece = min(thread / spread, PIECES - 1);
  const bool stores = thread == piece * spread;
  const RowParts row_parts(step, parts, share_tiles(parts, tiles_before(step, step.decodes)), row);
  pdl_wait();
  const uint4 merged =
      merge_piece<HEADS, HEAD_DIM, 5>(parts, row_parts, piece / HEAD_PIECES, piece % HEAD_PIECES, spread);
  if (stores) store_piece(output[row], piece, merged);
}
