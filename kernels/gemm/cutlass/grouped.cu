// The `cutlass` back end's product for experts, over sorted pairs. `gemm/operands.cuh` has its contract.
#include "gemm/grouped_tokens.cuh"
#include "gemm/cutlass/tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) grouped(const Gemm product, const Tokens tokens) {
  run(product, tokens);
}
