// The `deepgemm` back end's grouped GEMM for MoE experts, over rows sorted by expert (the contiguous layout), on TMA
// with WGMMA or tcgen05.
// `gemm/operands.cuh` has its contract. The tensor maps count in bytes.
#include "gemm/grouped_tokens.cuh"
#include "gemm/deepgemm/kernel.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    grouped(const __grid_constant__ TensorMap input_map, const __grid_constant__ TensorMap weight_map,
            const __grid_constant__ TensorMap output_map, const GemmParams gemm, const TokenParams tokens) {
  run(input_map, weight_map, output_map, gemm, tokens);
}
