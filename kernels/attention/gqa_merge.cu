// The split-KV combine of GQA decode: merges the partial results of `gqa_decode.cu` by their LSE.
// It serves DeepSeek-V4 too, whose heads it rotates back.
// Constants: HEADS, HEAD_DIM, SINKS; ROPE_PAIRS, the stride of those rotations, or zero for none.
// Blocks along x share a row (y), with `spread` threads for each of its pieces.
#include "attention/merge.cuh"
#include "attention/rope.cuh"
#include "common/memory.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void gqa_merge(BatchParams batch, SplitKvParams split_kv, StridedRows output, Spread spread,
                                     const float* sinks) {
  constexpr int HEAD_PIECES = HEAD_DIM / PIECE;
  constexpr int PIECES = HEADS * HEAD_PIECES;
  pdl_launch_dependents();
  const int row = blockIdx.y;
  const int own_piece = spread.piece_of(blockIdx.x * blockDim.x + threadIdx.x);
  const int piece = min(own_piece, PIECES - 1);
  const bool stores = own_piece < PIECES && spread.rank() == 0;
  const RowPartials partials(batch, split_kv, split_tiles(split_kv, tiles_before(batch, batch.decodes)), row);
  const float sink = SINKS ? load_constant(sinks + piece / HEAD_PIECES) : 0.0f;
  pdl_wait();
  uint4 merged = merge_piece<HEADS, HEAD_DIM, 5>(split_kv, partials, piece / HEAD_PIECES, piece % HEAD_PIECES, spread,
                                                 SINKS ? &sink : nullptr);
  if (const int rotary_piece = piece % HEAD_PIECES - (HEAD_DIM - QK_ROPE_HEAD_DIM) / PIECE;
      ROPE_PAIRS && rotary_piece >= 0) {
    CosSin<4> cos_sin;
    cos_sin.load(batch.rotations + i64(row) * ROPE_PAIRS, 4 * rotary_piece);
    cos_sin.invert();
    merged = rotate_interleaved(merged, cos_sin);
  }
  if (stores) store_piece(output[row], piece, merged);
}
