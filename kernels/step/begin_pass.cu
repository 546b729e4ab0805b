// Prepares the inputs of one pass of the model or of its MTP layer: token ids, positions, the slot mapping
// (`cache_rows`) and RoPE's cosines and sines. `Batch` in Rust describes them. A warp takes a row.
#include "common/pdl.cuh"
#include "common/warp.cuh"
#include "step/slot.cuh"

struct BatchRow {
  int slot;   // -1 for padding
  int depth;  // which of the slot's tokens the row is; -1 if the host gives the fields below
  int position;
  int token;
  int next;  // the token that follows, or -1 if that is about to be sampled
};

struct BatchArrays {
  int* token_ids;
  int* next_ids;  // the MTP layer's input
  int* positions;
  int* slots;
  int* cache_rows;
  float2* rotations;
  const int* block_tables;
  const float* frequencies;
  int* window_rows;
  const int* window_tables;  // null if no layer has a sliding window
};

extern "C" __global__ void begin_pass(const BatchRow* entries, Slot* slots, BatchArrays batch, int tokens,
                                      int table_stride, int page_tokens, int pairs, float gain) {
  const int row = blockIdx.x * (blockDim.x / 32) + warp_id();
  pdl_wait();
  if (row >= tokens) return;

  BatchRow entry = entries[row];
  if (entry.depth >= 0) {
    const Slot& slot = slots[entry.slot];
    entry.position = slot.position + entry.depth;
    entry.token = slot.tokens[entry.depth];
    entry.next = entry.depth < MAX_DRAFTS ? slot.tokens[entry.depth + 1] : 0;
  }

  if (lane_id() == 0) {
    const auto cache_row_in = [&](const int* tables) {
      if (entry.slot < 0) return -1;
      const int page = tables[i64(entry.slot) * table_stride + entry.position / page_tokens];
      return page * page_tokens + entry.position % page_tokens;
    };
    const int cache_row = cache_row_in(batch.block_tables);
    if (batch.window_tables) batch.window_rows[row] = cache_row_in(batch.window_tables);
    if (entry.next < 0) slots[entry.slot].position = entry.position;
    batch.token_ids[row] = entry.token;
    batch.next_ids[row] = max(entry.next, 0);
    batch.positions[row] = entry.position;
    batch.slots[row] = max(entry.slot, 0);
    batch.cache_rows[row] = cache_row;
  }

  for (int pair = lane_id(); pair < pairs; pair += 32) {
    float sine, cosine;
    sincosf(max(entry.position, 0) * batch.frequencies[pair], &sine, &cosine);
    batch.rotations[i64(row) * pairs + pair] = {gain * cosine, gain * sine};
  }
}
