// Appends the indexer's keys to their cache, after LayerNorm and RoPE. A page is one bf16 plane. Half a warp takes a
// row. Constant: INTERLEAVED.
#include "attention/batch.cuh"
#include "common/pdl.cuh"

constexpr int PIECES = INDEX_HEAD_DIM / PIECE;
constexpr int ROTARY_PIECES = QK_ROPE_HEAD_DIM / PIECE;

extern "C" __global__ void indexer_store(BatchParams batch, StridedRows keys, const float* weight, const float* bias,
                                         float epsilon, u8* cache, int rows) {
  pdl_launch_dependents();
  const int own_row = (blockIdx.x * blockDim.x + threadIdx.x) / PIECES;
  const int row = min(own_row, rows - 1);  // spare lanes still take part in the shuffles
  const int piece = threadIdx.x % PIECES;
  const float2* rotations = batch.rotations + i64(row) * (QK_ROPE_HEAD_DIM / 2);
  pdl_wait();

  float values[PIECE];
  unpack(load_piece(keys[row], piece), values);
  float sum = 0.0f, squares = 0.0f;
#pragma unroll
  for (float value : values) sum += value;
  const float mean = warp_sum<PIECES>(sum) / INDEX_HEAD_DIM;
#pragma unroll
  for (float& value : values) value -= mean, squares += value * value;
  const float factor = rsqrtf(warp_sum<PIECES>(squares) / INDEX_HEAD_DIM + epsilon);
#pragma unroll
  for (int i = 0; i < PIECE; ++i) values[i] = values[i] * factor * weight[PIECE * piece + i] + bias[PIECE * piece + i];

  float rotated[PIECE];
#pragma unroll
  for (int i = 0; i < PIECE; ++i) {
    const float partner = INTERLEAVED ? values[i ^ 1] : __shfl_xor_sync(ALL_LANES, values[i], ROTARY_PIECES / 2);
    const int column = PIECE * (piece % ROTARY_PIECES) + i;
    const float2 cos_sin = rotations[INTERLEAVED ? column / 2 : column % (QK_ROPE_HEAD_DIM / 2)];
    const bool is_second = INTERLEAVED ? column % 2 : column >= QK_ROPE_HEAD_DIM / 2;
    const float turned = values[i] * cos_sin.x + (is_second ? partner : -partner) * cos_sin.y;
    rotated[i] = piece < ROTARY_PIECES ? turned : values[i];
  }
  const uint4 stored = stored_order(pack(rotated));
  const int cache_row = batch.cache_rows[row];
  if (own_row >= rows || cache_row < 0) return;
  u8* page = cache + i64(cache_row / PAGE_TOKENS) * plane_bytes(INDEX_HEAD_DIM);
  *reinterpret_cast<uint4*>(page + piece_offset<INDEX_HEAD_DIM>(cache_row % PAGE_TOKENS, piece)) = stored;
}
