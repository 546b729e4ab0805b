// The RMSNorm of each head of GQA's queries and keys, into rows of the queries and then the keys.
// Constants: HEADS, KV_HEADS, HEAD_DIM.
// Blocks along y share a row (x), and their threads take a piece each.
#include "attention/batch.cuh"
#include "common/pdl.cuh"

constexpr int HEAD_PIECES = HEAD_DIM / PIECE;
constexpr int PIECES = (HEADS + KV_HEADS) * HEAD_PIECES;

extern "C" __global__ void qk_norm(StridedRows queries, StridedRows keys, const float* query_weight,
                                   const float* key_weight, float epsilon, StridedRows normed) {
  pdl_launch_dependents();
  const int row = blockIdx.x;
  const int thread = blockIdx.y * blockDim.x + threadIdx.x;
  const int piece = min(thread, PIECES - 1);
  const int key_piece = piece - HEADS * HEAD_PIECES;
  const float* weight = (key_piece < 0 ? query_weight : key_weight) + piece % HEAD_PIECES * PIECE;
  float weights[PIECE];
#pragma unroll
  for (int i = 0; i < PIECE; ++i) weights[i] = load_constant(weight + i);
  pdl_wait();

  float values[PIECE];
  unpack(key_piece < 0 ? load_piece(queries[row], piece) : load_piece(keys[row], key_piece), values);
  float squares = 0.0f;
#pragma unroll
  for (float value : values) squares += value * value;
  const float gain = rsqrtf(warp_sum<HEAD_PIECES>(squares) * (1.0f / HEAD_DIM) + epsilon);
#pragma unroll
  for (int i = 0; i < PIECE; ++i) values[i] *= gain * weights[i];
  if (thread < PIECES) store_piece(normed[row], piece, pack(values));
}
