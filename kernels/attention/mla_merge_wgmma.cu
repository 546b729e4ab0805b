// What `mla_merge.cu` does, for many rows: a GEMM for each head on WGMMA. Constants: HEADS, STAGES, MOST_ROWS.
//
// Merging is linear, so it comes last: each partial result goes to the tensor cores as it is, by a plain copy, and its
// product with W_UV is then weighted by its LSE. A block makes OUTPUTS values (x) of one head (y) for up to
// MOST_ROWS rows (z). Its weights stay in registers, as the MMA's rows, while the partial results stream by. Eight
// lanes load a row's partial results, and later merge their products.
#include "attention/gemms.cuh"
#include "attention/partial_line.cuh"
#include "common/wgmma.cuh"

constexpr int WARPS = 8;
constexpr int OUTPUTS = 16 * WARPS;
constexpr int ROW_LANES = 8;
constexpr int SLOTS = 32 * WARPS / ROW_LANES;
constexpr int OWN_PIECES = OUTPUTS / PIECE / ROW_LANES;
static_assert(V_HEAD_DIM % OUTPUTS == 0);

struct Shared {
  u8 stages[STAGES][plane_bytes(KV_LORA_RANK, SLOTS)];
  float products[2][SLOTS][OUTPUTS + 4];
  float lse[STAGES + 1][SLOTS];  // read a turn after its stage
  PartialLine<WARPS, MOST_ROWS> line;
};

using Weights = u32[KV_LORA_RANK / 16][4];

// The output that a row of the MMA makes. In this order eight lanes read their pieces' halves with no bank conflict.
INLINE int output_of(int mma_row) {
  return mma_row / 64 * 64 + mma_row % 32 / 4 * 8 + mma_row % 64 / 32 * 4 + mma_row % 4;
}

INLINE int own_mma_row(int half) { return threadIdx.x / 32 * 16 + 8 * half + lane_id() / 4; }

INLINE void load_partial(Shared& shared, const SplitKvParams& split_kv, u32 tile, int slot, int partial) {
  const int piece = threadIdx.x % ROW_LANES;
  const int at = partial * HEADS + blockIdx.y;
  const bf16* from = split_kv.outputs + i64(at) * KV_LORA_RANK + piece * PIECE;
  const u32 to = shared_address(shared.stages[tile % STAGES]) + piece_offset<KV_LORA_RANK>(slot, piece);
#pragma unroll
  for (int atom = 0; atom < KV_LORA_RANK / (8 * PIECE); ++atom)
    cp_async(to + atom * ATOM_BYTES, from + atom * 8 * PIECE);
  if (piece > 0) return;
  const u32 lse = shared_address(&shared.lse[tile % (STAGES + 1)][slot]);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(lse), "l"(split_kv.lse + at) : "memory");
}

// A lane's pieces of one row's output, over the products so far.
struct RowSums {
  float row_max = NO_MAX, row_sum = 0.0f;
  float sums[OWN_PIECES][PIECE] = {};

  INLINE void add(const float* product, float lse) {
    const float new_max = fmaxf(row_max, lse);
    const float correction = fast_exp2(row_max - new_max), weight = fast_exp2(lse - new_max);
    row_max = new_max;
    row_sum = row_sum * correction + weight;
#pragma unroll
    for (int i = 0; i < 2 * OWN_PIECES; ++i) {
      const float4 four = reinterpret_cast<const float4*>(product)[i * ROW_LANES + threadIdx.x % ROW_LANES];
      const float values[] = {four.x, four.y, four.z, four.w};
      float* half = sums[i / 2] + i % 2 * 4;
#pragma unroll
      for (int j = 0; j < 4; ++j) half[j] = half[j] * correction + weight * values[j];
    }
  }

  // A padding row gets zeros.
  INLINE void store(bf16* row) {
    const float factor = row_sum == 0.0f ? 0.0f : __fdividef(1.0f, row_sum);
#pragma unroll
    for (int i = 0; i < OWN_PIECES; ++i) {
#pragma unroll
      for (float& sum : sums[i]) sum *= factor;
      store_piece(row, i * ROW_LANES + threadIdx.x % ROW_LANES, pack(sums[i]));
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    mla_merge_wgmma(BatchParams batch, SplitKvParams split_kv, const bf16* kv_b_proj, StridedRows output) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  pdl_launch_dependents();
  const int head = blockIdx.y;
  const bf16* w_uv =
      kv_b_proj + (head * (QK_NOPE_HEAD_DIM + V_HEAD_DIM) + QK_NOPE_HEAD_DIM + blockIdx.x * OUTPUTS) * KV_LORA_RANK;
  // Loads of the weights would hold up those of the positions.
  if (lane_id() == 0) prefetch_l2(w_uv + own_mma_row(0) * KV_LORA_RANK, plane_bytes(KV_LORA_RANK, 16));
  const int begin = blockIdx.z * batch.decodes / gridDim.z;
  const int rows = (blockIdx.z + 1) * batch.decodes / gridDim.z - begin;
  shared.line.lay_out(batch, split_kv, begin, begin + rows);
  const int tiles = ceil_div(shared.line.first_slots[rows], SLOTS);
  uint4 pieces[KV_LORA_RANK / RUN][2];
#pragma unroll
  for (int i = 0; i < 2 * KV_LORA_RANK / RUN; ++i) {
    const bf16* row = w_uv + output_of(own_mma_row(i % 2)) * KV_LORA_RANK;
    pieces[i / 2][i % 2] = load_streaming(row + i / 2 * RUN + lane_id() % 4 * PIECE);
  }

  LineCursor<SLOTS> loading{int(threadIdx.x / ROW_LANES)}, merging = loading;
  const auto load = [&](int tile) {
    loading.walk(shared.line, batch, rows, tile,
                 [&](int slot, int partial) { load_partial(shared, split_kv, tile, slot, partial); });
    cp_async_commit();
  };
  RowSums merged;
  const auto merge = [&](u32 tile) {
    const int row = begin + merging.row;
    const auto add = [&](int slot, int) {
      merged.add(shared.products[tile % 2][slot], shared.lse[tile % (STAGES + 1)][slot]);
    };
    if (!merging.walk(shared.line, batch, rows, tile, add)) return;
    merged.store(output[row] + head * V_HEAD_DIM + blockIdx.x * OUTPUTS);
    merged = {};
  };

  pdl_wait();
#pragma unroll 1
  for (int tile = 0; tile < STAGES - 1; ++tile) load(tile);
  // Fragments meet a run in the stored order. The partial results are not in it, so the weights are transposed.
  Weights weights;
#pragma unroll
  for (int run = 0; run < KV_LORA_RANK / RUN; ++run) {
    set_a_fragments(weights + 2 * run, stored_order(pieces[run][0]), stored_order(pieces[run][1]));
  }
#pragma unroll 1
  for (u32 tile = 0; int(tile) < tiles; ++tile) {
    cp_async_wait<STAGES - 2>();
    fence_proxy_async();
    __syncthreads();
    load(tile + STAGES - 1);
    // The shuffle lets the descriptors stay in uniform registers.
    const u32 stage = __shfl_sync(ALL_LANES, shared_address(shared.stages[tile % STAGES]), 0);
    float sums[SLOTS / 2] = {};
    fence_operands(sums);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < KV_LORA_RANK / 16; ++k) {
      wgmma_bf16(sums, weights[k], qk_descriptor<KV_LORA_RANK>(stage, k), k > 0);
    }
    wgmma_commit();
    if (tile > 0) merge(tile - 1);
    __syncwarp();
    wgmma_wait<0>();
    fence_operands(sums);
#pragma unroll
    for (int i = 0; i < SLOTS / 2; ++i) {
      shared.products[tile % 2][i / 4 * 8 + lane_id() % 4 * 2 + i % 2][own_mma_row(half_of(i))] = sums[i];
    }
  }
  __syncthreads();
  merge(tiles - 1);
}
