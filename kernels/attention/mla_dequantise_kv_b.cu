// Dequantises MLA's `kv_b_proj` to bf16, once at start-up: `kv_b_proj` [head, QK_NOPE_HEAD_DIM + V_HEAD_DIM,
// KV_LORA_RANK] is each head's W_UK and W_UV, and `w_uk_t` [head, KV_LORA_RANK, QK_NOPE_HEAD_DIM] is W_UK transposed.
// Constant: FORMAT. A block takes a row, and a thread a value.
#include "attention/plane.cuh"
#include "common/formats.cuh"

extern "C" __global__ void mla_dequantise_kv_b(const void* values, const float* scales, bf16* kv_b_proj, bf16* w_uk_t) {
  const int row = blockIdx.x;
  const int column = threadIdx.x;
  const int at = row * KV_LORA_RANK + column;
  bf16 value;
  if constexpr (FORMAT == BF16) {
    value = static_cast<const bf16*>(values)[at];
  } else {
    const int block = row / SCALE_BLOCK * (KV_LORA_RANK / SCALE_BLOCK) + column / SCALE_BLOCK;
    const float unscaled = unpack(widen_e4m3<0>(static_cast<const e4m3*>(values)[at])).x;
    value = to_bf16(unscaled * scales[FORMAT == FP8_ROW ? row : block]);
  }
  kv_b_proj[at] = value;
  const int head = row / (QK_NOPE_HEAD_DIM + V_HEAD_DIM);
  const int in_head = row % (QK_NOPE_HEAD_DIM + V_HEAD_DIM);
  if (in_head < QK_NOPE_HEAD_DIM) w_uk_t[(head * KV_LORA_RANK + column) * QK_NOPE_HEAD_DIM + in_head] = value;
}
