// What `mla_absorb.cu` does, for many rows: a GEMM for each head on WGMMA. Constants: HEADS, WARPGROUPS.
//
// A block takes some tiles of rows (z) of one head (y), and a slice (x) of COLUMNS outputs for each warpgroup. Its
// weights stay in shared memory while the queries stream by. Writing the results takes most of the time, so TMA does
// that in whole lines during the next tile's MMAs. Each thread also rotates one piece of every tile.
#include "attention/mla.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

constexpr int THREADS = WARPGROUPS * WARPGROUP;
constexpr int STAGES = 2;
constexpr int ROWS = 64;
constexpr int COLUMNS = 128;
constexpr int BOX = 64;  // the width of what TMA moves: one swizzled row
constexpr int QUERY_WIDTH = QK_NOPE_HEAD_DIM + QK_ROPE_HEAD_DIM, ABSORBED_WIDTH = KV_LORA_RANK + QK_ROPE_HEAD_DIM;
constexpr int ROPE_PIECES = QK_ROPE_HEAD_DIM / PIECE;
static_assert(QK_NOPE_HEAD_DIM % BOX == 0);
static_assert(KV_LORA_RANK / COLUMNS * WARPGROUP == ROWS * ROPE_PIECES, "a head's slices have a thread for each piece");

struct Shared {
  bf16 weights[WARPGROUPS][QK_NOPE_HEAD_DIM / BOX][COLUMNS][BOX];
  bf16 queries[STAGES][QK_NOPE_HEAD_DIM / BOX][ROWS][BOX];
  bf16 results[THREADS / 32][COLUMNS / BOX][16][BOX];
  u64 barriers[STAGES + 1];

  INLINE Mbarrier queries_landed(u32 index) const { return {shared_address(barriers + index % STAGES)}; }
  INLINE Mbarrier weights_landed() const { return {shared_address(barriers + STAGES)}; }
};

INLINE int first_output(int warpgroup) { return (blockIdx.x * WARPGROUPS + warpgroup) * COLUMNS; }

INLINE void load_weights(Shared& shared, const TensorMap& w_uk_t) {
  shared.weights_landed().arrive_expect_tx(sizeof(shared.weights));
  for (int warpgroup = 0; warpgroup < WARPGROUPS; ++warpgroup) {
    for (int box = 0; box < QK_NOPE_HEAD_DIM / BOX; ++box) {
      tma_load(shared_address(shared.weights[warpgroup][box]), w_uk_t, shared.weights_landed(), box * BOX,
               blockIdx.y * KV_LORA_RANK + first_output(warpgroup));
    }
  }
}

INLINE void load_queries(Shared& shared, const TensorMap& queries, u32 index, int first_row) {
  shared.queries_landed(index).arrive_expect_tx(sizeof(shared.queries[0]));
  for (int box = 0; box < QK_NOPE_HEAD_DIM / BOX; ++box) {
    tma_load(shared_address(shared.queries[index % STAGES][box]), queries, shared.queries_landed(index),
             blockIdx.y * QUERY_WIDTH + box * BOX, first_row);
  }
}

INLINE void multiply_tile(float (&sums)[COLUMNS / 2], const Shared& shared, u32 index, int warpgroup) {
  shared.queries_landed(index).wait(index / STAGES % 2);
  __syncwarp();
  fence_operands(sums);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < QK_NOPE_HEAD_DIM; k += 16) {
    wgmma_bf16(sums, k_major_descriptor(shared_address(shared.queries[index % STAGES][k / BOX][0] + k % BOX)),
               k_major_descriptor(shared_address(shared.weights[warpgroup][k / BOX][0] + k % BOX)), k > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  fence_operands(sums);
}

// Each warp sends its 16 rows through buffers of its own.
INLINE void store_results(Shared& shared, const TensorMap& absorbed, const float (&sums)[COLUMNS / 2], int warp,
                          int first_row) {
#pragma unroll
  for (int box = 0; box < COLUMNS / BOX; ++box) {
    const u32 buffer = shared_address(shared.results[warp][box]);
    tma_store_wait<COLUMNS / BOX - 1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < BOX / 16; ++i) {
      const float* v = sums + box * BOX / 2 + 8 * i;
      stmatrix(buffer + swizzled(lane_id() % 16, 2 * i + lane_id() / 16),
               {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])});
    }
    fence_proxy_async();
    __syncwarp();
    if (lane_id() == 0) {
      const int column = blockIdx.y * ABSORBED_WIDTH + first_output(warp / 4) + box * BOX;
      tma_store(absorbed, buffer, column, first_row, CacheHint::EVICT_NORMAL);
      tma_store_commit();
    }
  }
}

// This thread's piece of a tile's q_rope. It loads a tile ahead, which hides the latency.
struct RopePiece {
  uint4 values = {};
  CosSin<4> cos_sin = {};

  static INLINE int own_row() { return (blockIdx.x * THREADS + threadIdx.x) / ROPE_PIECES; }
  static INLINE int piece() { return threadIdx.x % ROPE_PIECES; }

  INLINE void load(const BatchParams& batch, StridedRows queries, int first_row) {
    const int row = min(first_row + own_row(), batch.decodes - 1);
    values = load_piece(queries[row] + blockIdx.y * QUERY_WIDTH + QK_NOPE_HEAD_DIM, piece());
    cos_sin.load(batch.rotations + i64(row) * (QK_ROPE_HEAD_DIM / 2), 4 * piece());
  }

  INLINE void store(const BatchParams& batch, bf16* absorbed, int first_row) const {
    const int row = first_row + own_row();
    bf16* own = absorbed + (i64(row) * HEADS + blockIdx.y) * ABSORBED_WIDTH + KV_LORA_RANK;
    if (row < batch.decodes) store_piece(own, piece(), rotate_interleaved(values, cos_sin));
  }
};

// The grid's warps share the rows, a few to each block.
INLINE void append_rows(const BatchParams& batch, const MlaAppendParams& latents, u8* cache, int warp) {
  const int blocks = gridDim.x * HEADS * gridDim.z;
  const int block = (blockIdx.z * HEADS + blockIdx.y) * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (int row = warp * blocks + block; row < batch.decodes; row += THREADS / 32 * blocks) {
    store_latent_row(batch, latents, cache, row, 0);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mla_absorb_wgmma(const __grid_constant__ TensorMap query_map, const __grid_constant__ TensorMap w_uk_t,
                     const __grid_constant__ TensorMap absorbed_map, BatchParams batch, MlaAppendParams latents,
                     u8* cache, StridedRows queries, bf16* absorbed) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (batch.decodes > EARLY_GATHER_ROWS) pdl_launch_dependents();
  const int warp = warp_id();
  const bool is_loader = threadIdx.x == THREADS - 32;
  const int all_tiles = ceil_div(batch.decodes, ROWS);
  const int first_tile = blockIdx.z * all_tiles / gridDim.z;
  const int tiles = (blockIdx.z + 1) * all_tiles / gridDim.z - first_tile;
  const auto first_row = [&](int index) { return (first_tile + index) * ROWS; };
  if (is_loader) {
    for (u64& barrier : shared.barriers) Mbarrier{shared_address(&barrier)}.init(1);
    fence_mbarrier_init();
    load_weights(shared, w_uk_t);
    prefetch_tensor_map(query_map);
    prefetch_tensor_map(absorbed_map);
  }
  __syncthreads();

  pdl_wait();
  pdl_launch_dependents();
  for (int index = 0; is_loader && index < min(tiles, STAGES); ++index) {
    load_queries(shared, query_map, index, first_row(index));
  }
  __syncwarp();
  RopePiece rope;
  rope.load(batch, queries, first_row(0));
  append_rows(batch, latents, cache, warp);
  shared.weights_landed().wait(0);
#pragma unroll 1
  for (int index = 0; index < tiles; ++index) {
    float sums[COLUMNS / 2] = {};
    multiply_tile(sums, shared, index, warp / 4);
    const int warp_row = first_row(index) + warp % 4 * 16;
    if (warp_row < batch.decodes) store_results(shared, absorbed_map, sums, warp, warp_row);
    rope.store(batch, absorbed, first_row(index));
    if (index + 1 < tiles) rope.load(batch, queries, first_row(index + 1));
    if (index + STAGES >= tiles) continue;
    __syncthreads();
    if (is_loader) load_queries(shared, query_map, index + STAGES, first_row(index + STAGES));
  }
  tma_store_wait<0>();
}
