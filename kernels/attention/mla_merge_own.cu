// Context parallelism: merges a rank's partial results over its own part of each context, for the heads' owners to
// merge again. `merged` is [row, head, KV_LORA_RANK + PIECE], with the LSE in the last piece. Constant: HEADS. A thread
// takes a piece, and blocks along x share a row (y).
#include "attention/merge.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void mla_merge_own(BatchParams batch, SplitKvParams split_kv, bf16* merged) {
  constexpr int PIECES = KV_LORA_RANK / PIECE;
  pdl_launch_dependents();
  const int row = blockIdx.y;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int head = thread / PIECES, piece = thread % PIECES;
  const RowPartials partials(batch, split_kv, split_tiles(split_kv, tiles_before(batch, batch.decodes)), row);
  pdl_wait();
  if (head >= HEADS) return;
  float lse;
  bf16* own = merged + (i64(row) * HEADS + head) * (KV_LORA_RANK + PIECE);
  store_piece(own, piece, merge_piece<HEADS, KV_LORA_RANK, 5>(split_kv, partials, head, piece, {1}, nullptr, &lse));
  if (piece == 0) store_piece(own, PIECES, {__float_as_uint(lse), 0, 0, 0});
}
