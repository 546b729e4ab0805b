// The `deepgemm` back end's product for experts, over sorted pairs. `gemm/operands.cuh` has its contract; the maps are
// of bytes.
#include "gemm/grouped_tokens.cuh"
#include "gemm/deepgemm/roles.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    grouped(const __grid_constant__ TensorMap input_map, const __grid_constant__ TensorMap weight_map,
            const __grid_constant__ TensorMap output_map, const Gemm product, const Tokens tokens) {
  run(input_map, weight_map, output_map, product, tokens);
}
