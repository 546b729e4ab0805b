// The `cutlass` back end's dense product. `gemm/operands.cuh` has its contract.
#include "gemm/dense_tokens.cuh"
#include "gemm/cutlass/tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) dense(const Gemm product, const Tokens tokens) {
  run(product, tokens);
}
