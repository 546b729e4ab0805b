// The `cutlass` back end's product for experts, over sorted pairs. `gemm/product.cuh` has its contract.
#include "moe/tokens.cuh"
#include "gemm/cutlass/tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) grouped(const Product product, const Tokens tokens) {
  run(product, tokens);
}
