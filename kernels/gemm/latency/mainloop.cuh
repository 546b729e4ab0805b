// The `latency` back end's mainloop. A warp copies its k-blocks through a ring of its own in shared memory. So it needs
// no barrier until the end, and the ring fills during the PDL wait.
//
// Constants: those of `warp_tile.cuh`; STAGES; TMA.
#pragma once
#include "common/pdl.cuh"
#include "gemm/latency/warp_tile.cuh"
#include "gemm/latency/weight_ring.cuh"

constexpr int RING_BYTES = STAGES * 2 * WARP_PAIRS * 128;

// With fewer than 8 tokens, the MMA's spare columns hold the activations of later k-blocks. One load then serves a
// *round* of k-blocks, and each keeps only its own columns of the result.
constexpr int ROUND_K_BLOCKS = greater(8 / TOKENS, 1);
constexpr int ROUNDS = ceil_div(WARP_K_BLOCKS, ROUND_K_BLOCKS);

static_assert(WARP_K_BLOCKS <= 32, "a lane holds one k-block's scale");
static_assert(TOKENS <= 32 * STAGES, "a warp's sums reuse its ring");

struct SharedStorage {
  u8 rings[WARPS][RING_BYTES];
  float2 inbox[CLUSTER > 1 ? TOKENS * BLOCK_PAIRS : 1];
  u64 inbox_barrier, ring_barriers[WARPS][STAGES];
  uint4 group_scales[FOUR_BIT ? WARPS : 1][STAGES][2 * WARP_PAIRS];  // has room only in four bits
};

extern __shared__ __align__(1024) SharedStorage shared[];

class Mainloop {
 public:
  // `k_split` is this warp's share of K. `row_of_token(token)` is that token's input, or null.
  template <typename RowOfToken>
  INLINE Mainloop(const TensorMap& map, int k_split, RowOfToken row_of_token)
      : k_split(k_split), ring{shared->rings[warp_id()], shared_address(shared->ring_barriers[warp_id()]), map} {
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; ++tile) inputs[tile] = row_of_token(8 * tile + lane_id() / 4 % TOKENS);
    ring.init();
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0)
        inbox_barrier().init(1), inbox_barrier().arrive_expect_tx(sizeof(shared->inbox)), fence_mbarrier_init();
      cluster_sync();
    }
  }

  // Starts the copies of this warp's rows, which begin at `first_pair` of `expert`. A kernel that is early spreads them
  // over `clocks`, since a flood of them would triple the latency of the loads that earlier kernels are waiting for.
  INLINE void request_weights(Weight weight, int expert, int first_pair, int clocks = 0) {
    ring.aim(weight.values, expert * N + row_of(first_pair, 0), (expert + 1) * N);
    constexpr int EXPERT_SCALES = FORMAT == FP8_BLOCK ? ceil_div(N, SCALE_BLOCK) * K_BLOCKS : N;
    load_scales(weight.scales + expert * EXPERT_SCALES, first_pair);
    if constexpr (BIASED) load_by_row(biases, weight.bias + expert * N, first_pair, k_split == 0);
    const u32 start = clock();
    const u32 gap = clocks / (STAGES * WARPS);
#pragma unroll 1
    for (int k_block = 0; k_block < STAGES; ++k_block) {
      while (gap > 0 && u32(clock()) - start < gap * (k_block * WARPS + threadIdx.x / 32)) __nanosleep(100);
      __syncwarp();
      fetch(k_block);
    }
  }

  // An expert's down GEMM has inputs that are already weighted, so it weighs only its bias. A lane gives the routing
  // weight of the token with its number.
  INLINE void weigh_bias(float routing_weight) { bias_share = routing_weight; }

  // Starts the loads of the first activations. When they are ready as soon as the weights, ask for them first.
  INLINE void request_inputs() { load_activations(0); }

  // The first column of the k-block whose activations this lane holds in `round`, or -1 past the end.
  INLINE int round_column(int round) const {
    const int k_block = round * ROUND_K_BLOCKS + (TOKENS < 8 ? lane_id() / 4 / TOKENS : 0);
    return has_k_block(k_block) ? (k_block * K_SPLITS + k_split) * BLOCK_K : -1;
  }

  // `adjust(round, activations)` may change what was loaded. The loops stay rolled: a launch runs this code once, so
  // fetching it costs more than running it. With LAUNCH_AT, the next kernel may start from that k-block on.
  template <int LAUNCH_AT = -1, typename Adjust>
  INLINE void multiply(Adjust adjust) {
    constexpr bool LOAD_AHEAD = TOKEN_TILES <= (FOUR_BIT ? 1 : 2);
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      Activations current[TOKEN_TILES];
#pragma unroll
      for (int tile = 0; tile < TOKEN_TILES; ++tile) {
        current[tile] = next[tile];
        adjust(round, current[tile]);
        current[tile].prepare();
      }
      if (ROUNDS > 1 && LOAD_AHEAD) load_activations(round + 1);
#pragma unroll 1
      for (int i = 0, k_block = round * ROUND_K_BLOCKS; i < ROUND_K_BLOCKS && has_k_block(k_block); ++i, ++k_block) {
        if (LAUNCH_AT >= 0 && k_block == LAUNCH_AT) pdl_launch_dependents();
        multiply_k_block(k_block, i, current);
        __syncwarp();
        if (WARP_K_BLOCKS > STAGES) fetch(k_block + STAGES);
      }
      if (ROUNDS > 1 && !LOAD_AHEAD) load_activations(round + 1);
    }
    leave_sums();
  }

  template <int LAUNCH_AT = -1>
  INLINE void multiply() {
    multiply<LAUNCH_AT>([](int, Activations&) {});
  }

  // In place of `multiply`, for a warp that has nothing to add.
  static INLINE void leave_zeros() {
    for (int i = lane_id(); i < TOKENS * WARP_PAIRS; i += 32) warp_sums(threadIdx.x / 32)[i] = {0.0f, 0.0f};
  }

  // The split-K reduction: adds the sums of each run of `SUMMED` warps, and of the cluster's blocks, in a fixed order.
  // Calls `store(token, pair, sums)` with indices that count from the block's first.
  template <typename Store>
  static INLINE void finish(Store store) {
    constexpr int THREADS = 32 * WARPS;
    constexpr int RESULTS = TOKENS * BLOCK_PAIRS;
    constexpr int SHARE = RESULTS / CLUSTER;
    __syncthreads();
    for (int i = threadIdx.x; i < RESULTS; i += THREADS) {
      const int token = i / BLOCK_PAIRS;
      const int pair = i % BLOCK_PAIRS;
      const float2* first = warp_sums(pair / WARP_PAIRS * SUMMED) + place_of(token, pair % WARP_PAIRS);
      const float2 sums = add_up<SUMMED, RING_BYTES / sizeof(float2)>(first);
      if constexpr (CLUSTER == 1) {
        store(token, pair, sums);
      } else {
        st_async_to_block(i / SHARE, shared_address(shared->inbox + block_rank_in_cluster() * SHARE + i % SHARE), sums,
                          inbox_barrier());
      }
    }
    if constexpr (CLUSTER > 1) {
      inbox_barrier().wait(0);
      for (int i = threadIdx.x; i < SHARE; i += THREADS) {
        const int result = block_rank_in_cluster() * SHARE + i;
        store(result / BLOCK_PAIRS, result % BLOCK_PAIRS, add_up<CLUSTER, SHARE>(shared->inbox + i));
      }
    }
  }

  // In place of `finish` where no sums are added: this warp writes its own to the first `tokens` rows, four at a time.
  static INLINE void store_unsplit(bf16* rows, int first_pair, int tokens) {
    __syncwarp();
#pragma unroll 2
    for (int i = 4 * lane_id(); i < tokens * WARP_PAIRS; i += 4 * 32) {
      const int token = i / WARP_PAIRS;
      const int pair = i % WARP_PAIRS;
      const float4* sums = (const float4*)(warp_sums(threadIdx.x / 32) + place_of(token, pair));
      const float4 low = sums[0], high = sums[1];
      bf16* to = rows + token * N + row_of(first_pair, 0) + pair;
      *(uint2*)to = {pack(low.x, low.z), pack(high.x, high.z)};
      *(uint2*)(to + SIDE_ROWS) = {pack(low.y, low.w), pack(high.y, high.w)};
    }
  }

  // The whole block calls this between one mainloop's stores and the next mainloop, whose copies overwrite the sums.
  static INLINE void make_room_for_another() {
    fence_proxy_async();
    __syncthreads();
    if (lane_id() < STAGES) Mbarrier{shared_address(shared->ring_barriers[threadIdx.x / 32] + lane_id())}.invalidate();
  }

 private:
  const int k_split;
  WeightRing<TMA, WARP_PAIRS, SIDE_ROWS, ROW_BYTES, STAGES> ring;
  const bf16* inputs[TOKEN_TILES];
  Activations next[TOKEN_TILES];
  // Block scales: of each side of the row pairs, for the k-block with this lane's number. Row scales: of this lane's
  // rows.
  float scales[HAS_ROW_SCALES ? ROW_TILES : 1][2];
  float biases[ROW_TILES][2], bias_share = 1.0f;  // of this lane's rows, in the first warp along K
  float sums[ROW_TILES][TOKEN_TILES][4] = {};

  static INLINE Mbarrier inbox_barrier() { return {shared_address(&shared->inbox_barrier)}; }

  INLINE bool has_k_block(int k_block) const {
    return k_block < WARP_K_BLOCKS && (K_BLOCKS % K_SPLITS == 0 || k_block * K_SPLITS + k_split < K_BLOCKS);
  }

  INLINE void fetch(int k_block) const {
    if constexpr (FOUR_BIT) fetch_group_scales(k_block);
    ring.fetch(k_block, (k_block * K_SPLITS + k_split) * 128, has_k_block(k_block));
  }

  // Where a k-block's scales start among its row's.
  INLINE int first_scale_byte(int k_block) const { return group_scale_bytes(BLOCK_K) * (k_block * K_SPLITS + k_split); }

  static INLINE uint4* group_scales(int k_block) { return shared->group_scales[threadIdx.x / 32][k_block % STAGES]; }

  // Copies the 16 bytes of each row that hold the k-block's scales. Without TMA, they join the ring's group of copies.
  INLINE void fetch_group_scales(int k_block) const {
    for (int i = lane_id(); has_k_block(k_block) && i < 2 * WARP_PAIRS; i += 32) {
      const int row = ring.first_row + i / WARP_PAIRS * SIDE_ROWS + i % WARP_PAIRS;
      const u8* from = ring.values + i64(row) * ROW_BYTES + K / 2 + first_scale_byte(k_block) / 16 * 16;
      cp_async(shared_address(group_scales(k_block) + i), from, row < ring.end_row);
    }
    if (TMA) cp_async_commit();
  }

  // The scales of this lane's quarter of a k-block, for one of the warp's rows.
  INLINE u32 own_group_scales(int k_block, int row) const {
    const int byte = first_scale_byte(k_block) % 16 + group_scale_bytes(Activations::column(0));
    return ((const u32*)(group_scales(k_block) + row))[byte / 4] >> 8 * (byte % 4);
  }

  INLINE void load_scales(const float* from, int first_pair) {
    if constexpr (HAS_ROW_SCALES) load_by_row(scales, from, first_pair, true);
#pragma unroll
    for (int side = 0; FORMAT == FP8_BLOCK && side < 2; ++side) {
      const int at = row_of(first_pair, side) / SCALE_BLOCK * K_BLOCKS + lane_id() * K_SPLITS + k_split;
      scales[0][side] = has_k_block(lane_id()) && has_row(first_pair, side) ? load_constant(from + at) : 0.0f;
    }
  }

  // One value for each of this lane's rows, or zeros unless `wanted`.
  template <int TILES>
  static INLINE void load_by_row(float (&values)[TILES][2], const float* from, int first_pair, bool wanted) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const int pair = first_pair + 8 * tile + lane_id() / 4;
        values[tile][side] = wanted && has_row(pair, side) ? load_constant(from + row_of(pair, side)) : 0.0f;
      }
    }
  }

  INLINE void load_activations(int round) {
    const int column = round_column(round);
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; ++tile) next[tile].load(inputs[tile], column);
  }

  INLINE void multiply_k_block(int k_block, int index_in_round, const Activations (&activations)[TOKEN_TILES]) {
    const u8* stage = ring.wait<(WARP_K_BLOCKS > STAGES)>(k_block);
    if constexpr (FOUR_BIT && TMA) cp_async_wait<(WARP_K_BLOCKS > STAGES) ? STAGES - 1 : 0>(), __syncwarp();
    float scale[2] = {1.0f, 1.0f};
    if constexpr (FORMAT == FP8_BLOCK) {
      scale[0] = __shfl_sync(ALL_LANES, scales[0][0], k_block);
      scale[1] = GATED ? __shfl_sync(ALL_LANES, scales[0][1], k_block) : scale[0];
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      float partial[TOKEN_TILES][4] = {};
      uint2 side_scales = {};
      if constexpr (FOUR_BIT) {
        const int row = 8 * tile + lane_id() / 4;
        side_scales = {own_group_scales(k_block, row), own_group_scales(k_block, row + WARP_PAIRS)};
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u8* row = stage + ring.offset(8 * tile + lane_id() / 4, lane_id() % 4 * 2 + half);
        const uint4 first = *(const uint4*)row, second = *(const uint4*)(row + WARP_PAIRS * 128);
        multiply_chunk(first, second, side_scales, half, activations, partial);
      }
#pragma unroll
      for (int n = 0; n < TOKEN_TILES; ++n) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const bool ours = TOKENS >= 8 || (lane_id() % 4 * 2 + c % 2) / TOKENS == index_in_round;
          if (ours) sums[tile][n][c] += scale[c / 2] * partial[n][c];
        }
      }
    }
  }

  // A warp's sums, float2 [TOKENS, WARP_PAIRS], which take its ring's place.
  static INLINE float2* warp_sums(int warp) { return (float2*)shared->rings[warp]; }

  // Runs of four pairs are swizzled, or a quad's stores would all meet in one bank.
  static INLINE int place_of(int token, int pair) { return token * WARP_PAIRS + (pair ^ token / 2 * 4 % WARP_PAIRS); }

  INLINE void leave_sums() {
    const int first_token = lane_id() % 4 * 2;
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
#pragma unroll
      for (int n = 0; n < TOKEN_TILES; ++n) {
        float (&c)[4] = sums[tile][n];
        if (TOKENS == 1) c[0] += c[1], c[2] += c[3];
#pragma unroll
        for (int i = 0; i < 4; i += TOKENS == 1 ? 2 : 1) {
          // Gathers a token's columns from the round's k-blocks.
          if (TOKENS <= 4) c[i] += __shfl_xor_sync(ALL_LANES, c[i], 2);
          if (TOKENS <= 2) c[i] += __shfl_xor_sync(ALL_LANES, c[i], 1);
          if (FP8) c[i] *= SCALE_GAIN;
          if (FOUR_BIT) c[i] *= FOUR_BIT_SUM_GAIN;
          if constexpr (HAS_ROW_SCALES) c[i] *= scales[tile][i / 2];
        }
#pragma unroll
        for (int i = 0; i < lesser(TOKENS, 2); ++i) {
          const int token = 8 * n + first_token + i;
          if constexpr (BIASED) {
            const float share = __shfl_sync(ALL_LANES, bias_share, token);
            c[i] += share * biases[tile][0], c[2 + i] += share * biases[tile][1];
          }
          if (token < TOKENS) ((float2*)ring.stages)[place_of(token, 8 * tile + lane_id() / 4)] = {c[i], c[2 + i]};
        }
      }
    }
  }

  template <int COUNT, int STRIDE>
  static INLINE float2 add_up(const float2* terms) {
    float2 sum = terms[0];
#pragma unroll
    for (int i = 1; i < COUNT; ++i) sum = {sum.x + terms[i * STRIDE].x, sum.y + terms[i * STRIDE].y};
    return sum;
  }
};
