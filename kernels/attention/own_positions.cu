// Context parallelism: of each page of `ranks` * PAGE_TOKENS tokens, a rank keeps the PAGE_TOKENS at its own index.
// This gives each row's last position among the tokens that the rank keeps, and its row of the rank's KV cache; -1 for
// none.
#include "attention/batch.cuh"
#include "common/pdl.cuh"

extern "C" __global__ void own_positions(BatchParams batch, int rows, int rank, int ranks, int* positions,
                                         int* cache_rows) {
  pdl_wait();
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  const int position = batch.positions[row];
  const int page = position / (ranks * PAGE_TOKENS);
  const int in_part = position % (ranks * PAGE_TOKENS) - rank * PAGE_TOKENS;
  const bool is_own = in_part >= 0 && in_part < PAGE_TOKENS;
  positions[row] = page * PAGE_TOKENS + min(max(in_part, -1), PAGE_TOKENS - 1);
  cache_rows[row] =
      is_own ? batch.block_tables[batch.slots[row] * batch.table_stride + page] * PAGE_TOKENS + in_part : -1;
}
