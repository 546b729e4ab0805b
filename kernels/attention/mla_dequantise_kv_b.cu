// Turns `kv_b_proj` into bf16: `expanders` [head, PLAIN + VALUE, LATENT] as it is, and `absorbers` [head, LATENT,
// PLAIN], the transposes of its key rows. Constant: FORMAT. A block takes a row, and a thread a value.
#include "attention/plane.cuh"
#include "common/formats.cuh"

extern "C" __global__ void mla_dequantise_kv_b(const void* values, const float* scales, bf16* expanders, bf16* absorbers) {
  const int row = blockIdx.x, column = threadIdx.x, at = row * LATENT + column;
  bf16 value;
  if constexpr (FORMAT == BF16) {
    value = static_cast<const bf16*>(values)[at];
  } else {
    const int block = row / SCALE_BLOCK * (LATENT / SCALE_BLOCK) + column / SCALE_BLOCK;
    const float unscaled = unpack(widen_e4m3<0>(static_cast<const e4m3*>(values)[at])).x;
    value = to_bf16(unscaled * scales[FORMAT == FP8_ROW ? row : block]);
  }
  expanders[at] = value;
  const int head = row / (PLAIN + VALUE), in_head = row % (PLAIN + VALUE);
  if (in_head < PLAIN) absorbers[(head * LATENT + column) * PLAIN + in_head] = value;
}
