// Fused residual add and RMSNorm, a block for each token: residual += scale x (the sum of the token's terms), and then
// out = rms_norm(residual) x weight, in bf16 and, where `fp8` is given, quantised to E4M3 too. With no residual it is
// the plain RMSNorm of the terms' sum.
// Constants: those of `row.cuh` and `terms.cuh`.
#include "norm/terms.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, INT8_TERMS ? 2 : 0)
    add_norm(StridedRows terms, const int* places, float scale, StridedRows residual, int starts_residual,
             const float* weight, float epsilon, StridedRows out, Fp8RowsParams fp8) {
  __shared__ float warp_squares[THREADS / 32];
  pdl_launch_dependents();
  const int token = blockIdx.x;
  uint4 weights[CHUNKS][2];
  // INT8 terms take so long to sum that two blocks share an SM, which leaves no registers for the weights until then.
  if (!INT8_TERMS) load_weights(weight, weights);
  pdl_wait();

  uint4 old[CHUNKS];
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) old[chunk] = residual.load(starts_residual ? -1 : token, chunk);
  const Terms added(terms, places, token);
  float values[CHUNKS][8];
  float squares = 0.0f;
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    unpack(old[chunk], values[chunk]);
    added.add_to(values[chunk], chunk, scale);
    add_squares(squares, values[chunk]);
  }
  if (INT8_TERMS) load_weights(weight, weights);
  norm_and_store(values, squares, weights, epsilon, token, residual, out, fp8, warp_squares);
}
