// The `cutlass` back end's dense product. `gemm/product.cuh` has its contract.
#include "gemm/tokens.cuh"
#include "gemm/cutlass/tile.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) dense(const Product product, const Tokens tokens) {
  run(product, tokens);
}
