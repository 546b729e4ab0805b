// The `cutlass` back end's grouped GEMM for MoE experts, over rows sorted by expert, on `cp.async` and `mma.sync`.
// `gemm/operands.cuh` has its contract.
#include "gemm/grouped_tokens.cuh"
#include "gemm/cutlass/kernel.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) grouped(const GemmParams gemm, const TokenParams tokens) {
  run(gemm, tokens);
}
