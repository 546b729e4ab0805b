// The `cutlass` back end's dense GEMM, in FP8 or bf16, on `cp.async` and `mma.sync`.
// `gemm/operands.cuh` has its contract.
#include "gemm/dense_tokens.cuh"
#include "gemm/cutlass/kernel.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) dense(const GemmParams gemm, const TokenParams tokens) {
  run(gemm, tokens);
}
