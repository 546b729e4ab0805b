// Norms and rotates DeepSeek-V4's KV and queries. The KV goes to the window's cache, a row of one KiB in the stored
// order, and the queries to `prepared` [row, heads, KV_LORA_RANK]. Constant: ROPE_PAIRS, the stride of the rotations.
// A warp takes one vector of a row (x): first the KV, then each head.
#include "attention/batch.cuh"
#include "attention/paged_plane.cuh"
#include "attention/rope.cuh"
#include "common/pdl.cuh"

constexpr int FIRST_ROTARY_LANE = 32 - QK_ROPE_HEAD_DIM / PIECE;

extern "C" __global__ void mqa_prepare(BatchParams batch, StridedRows kv, const float* kv_norm, float epsilon,
                                       u8* pages, PagedPlane window, StridedRows queries, bf16* prepared, int heads) {
  pdl_launch_dependents();
  const int row = blockIdx.x;
  const int head = blockIdx.y * (blockDim.x / 32) + warp_id() - 1;
  const int position = batch.positions[row];
  CosSin<4> cos_sin;
  cos_sin.load(batch.rotations + i64(row) * ROPE_PAIRS, 4 * max(lane_id() - FIRST_ROTARY_LANE, 0));
  pdl_wait();
  if (head >= heads || position < 0) return;

  float values[2][PIECE];
  float squares = 0.0f;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    unpack(load_piece(head < 0 ? kv[row] : queries[row] + head * KV_LORA_RANK, 32 * half + lane_id()), values[half]);
#pragma unroll
    for (float value : values[half]) squares += value * value;
  }
  const float factor = rsqrtf(warp_sum(squares) / KV_LORA_RANK + epsilon);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int piece = 32 * half + lane_id();
#pragma unroll
    for (int i = 0; i < PIECE; ++i) values[half][i] *= head < 0 ? factor * kv_norm[PIECE * piece + i] : factor;
    if (half == 1 && lane_id() >= FIRST_ROTARY_LANE) rotate_interleaved(values[half], cos_sin);
    if (head < 0) {
      u8* cached = pages + i64(window.row<1>(batch.slots[row], position)) * KIB;
      reinterpret_cast<uint4*>(cached)[piece] = stored_order(pack(values[half]));
    } else {
      store_piece(prepared + (i64(row) * heads + head) * KV_LORA_RANK, piece, pack(values[half]));
    }
  }
}
