// `grouped.cu`'s GEMM, by blocks that stay on their SMs, for four-bit weights whose activations fit a warp's registers.
//
// A *team* of SPLIT_K warps takes an even share of the *units*, each of which is a warp's row pairs for one tile of
// tokens. So a warp loads its activations once for each tile, and the weights stream through the team's ring as long
// runs of consecutive bytes. The warps take turns to add up a unit's sums and to refill its slot, and the others go on.
//
// Constants: those of `warp_tile.cuh`; EXPERTS_PER_TOKEN; SLOTS in a ring, each for one unit; SHARED_BYTES.
#include "common/pdl.cuh"
#include "common/tma.cuh"
#include "gemm/latency/warp_tile.cuh"

constexpr int TILE_UNITS = N / (2 * WARP_PAIRS);
// A *crew* of teams takes turns at one run of units, since memory serves fewer runs faster. Each team then loads its
// activations more often, which pays only where an expert has many units.
constexpr u32 CREW_TEAMS = TILE_UNITS / ROW_WARPS >= 64 ? 4 : 1;

static_assert(FOUR_BIT && N % (2 * WARP_PAIRS) == 0 && CLUSTER == 1 && TOKENS % 8 == 0);

using Sums = float[ROW_TILES][TOKEN_TILES][4];

using Rows = u8[2][WARP_PAIRS][ROW_BYTES];

// All that goes with a unit's rows.
struct Slot {
  float4 sums[SPLIT_K][ROW_TILES][TOKEN_TILES][32];
  float scales[2][WARP_PAIRS], biases[2][WARP_PAIRS];
  u64 barriers[2];

  INLINE Mbarrier full() const { return {shared_address(barriers)}; }
  INLINE Mbarrier multiplied() const { return {shared_address(barriers + 1)}; }
};

// The rows lie apart from their slots, since a bulk copy is faster to a multiple of 128 bytes.
struct Rings {
  Rows rows[ROW_WARPS][SLOTS];
  Slot slots[ROW_WARPS][SLOTS];
};

static_assert(sizeof(Rings) == SHARED_BYTES);

extern __shared__ __align__(128) Rings rings[];

// Copies a float for each of a unit's rows. `start(side)` is the first one's index.
template <typename Start>
INLINE void copy_by_row(float (&to)[2][WARP_PAIRS], const float* from, Start start) {
  const int side = lane_id() / WARP_PAIRS, i = lane_id() % WARP_PAIRS;
  if (side < 2) copy_scale(shared_address(&to[side][i]), from + start(side) + i);
}

INLINE void fill(Slot& slot, Rows& rows, Weight weight, int expert, int unit) {
  const auto first_row = [&](int side) { return expert * N + row_of(unit % TILE_UNITS * WARP_PAIRS, side); };
  if (elect_one()) {
    slot.full().arrive_expect_tx(sizeof(rows));
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      tma_load_1d(shared_address(rows[side]), weight.values + i64(first_row(side)) * ROW_BYTES, sizeof(rows[side]),
                  slot.full(), CacheHint::EVICT_FIRST);
    }
  }
  if constexpr (HAS_ROW_SCALES) copy_by_row(slot.scales, weight.scales, first_row);
  if constexpr (BIASED) copy_by_row(slot.biases, weight.bias, first_row);
  slot.full().cp_async_arrive();
}

// The scales of this lane's quarter of a k-block.
INLINE u32 own_group_scales(const u8* row, int k_block) {
  const u8* scales = row + K / 2 + group_scale_bytes(k_block * BLOCK_K + Activations::column(0));
  return group_scale_bytes(BLOCK_K / 4) == 2 ? *(const u16*)scales : *(const u32*)scales;
}

INLINE void multiply_k_block(const Rows& rows, int k_block, const Activations (&activations)[TOKEN_TILES], Sums& sums) {
  // Past a row's end the activations are zero, so any codes will do.
  const int own_byte = 128 * k_block + 32 * (lane_id() % 4);
  const int first_byte = K % BLOCK_K == 0 || own_byte < K / 2 ? own_byte : 0;
#pragma unroll
  for (int tile = 0; tile < ROW_TILES; ++tile) {
    const u8 *first = rows[0][8 * tile + lane_id() / 4], *second = rows[1][8 * tile + lane_id() / 4];
    const uint2 side_scales = {own_group_scales(first, k_block), own_group_scales(second, k_block)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = first_byte + 16 * half;
      multiply_chunk(*(const uint4*)(first + at), *(const uint4*)(second + at), side_scales, half, activations,
                     sums[tile]);
    }
  }
}

INLINE void leave_sums(Slot& slot, int k_split, const Sums& sums) {
#pragma unroll
  for (int i = 0; i < ROW_TILES * TOKEN_TILES; ++i) {
    const float (&c)[4] = sums[i / TOKEN_TILES][i % TOKEN_TILES];
    slot.sums[k_split][i / TOKEN_TILES][i % TOKEN_TILES][lane_id()] = {c[0], c[1], c[2], c[3]};
  }
}

// Adds the team's sums in a fixed order. Only a few terms at a time find room beside the activations.
INLINE void add_up(const Slot& slot, Sums& sums) {
  constexpr int WARP_TILES = ROW_TILES * TOKEN_TILES;
#pragma unroll
  for (int i = 0; i < 4 * WARP_TILES; ++i) sums[i / 4 / TOKEN_TILES][i / 4 % TOKEN_TILES][i % 4] = 0.0f;
#pragma unroll 4 / WARP_TILES
  for (int k_split = 0; k_split < SPLIT_K; ++k_split) {
#pragma unroll
    for (int i = 0; i < WARP_TILES; ++i) {
      float (&c)[4] = sums[i / TOKEN_TILES][i % TOKEN_TILES];
      const float4 term = slot.sums[k_split][i / TOKEN_TILES][i % TOKEN_TILES][lane_id()];
      c[0] += term.x, c[1] += term.y, c[2] += term.z, c[3] += term.w;
    }
  }
}

// A tile's tokens, as a warp holds them.
struct Tokens {
  Activations activations[WARP_K_BLOCKS][TOKEN_TILES];
  // Of the token with this lane's number. Padding has the row -1.
  int output_row;
  float routing_weight;

  INLINE void load(const int* pairs, int tile, const float* routing_weights, const bf16* in, int in_stride,
                   int k_split) {
    const int own_pair = __ldcg(pairs + tile * TOKENS + lane_id() % TOKENS);
    output_row = GATED || own_pair < 0 ? own_pair : tile * TOKENS + lane_id() % TOKENS;
    routing_weight = (GATED || BIASED) && own_pair >= 0 ? load_constant(routing_weights + own_pair) : 1.0f;
#pragma unroll
    for (int n = 0; n < TOKEN_TILES; ++n) {
      const int pair = __shfl_sync(ALL_LANES, own_pair, 8 * n + lane_id() / 4);
      const bf16* row = pair < 0 ? nullptr : in + i64(GATED ? pair / EXPERTS_PER_TOKEN : pair) * in_stride;
#pragma unroll
      for (int i = 0; i < WARP_K_BLOCKS; ++i) {
        const int k_block = i * SPLIT_K + k_split;
        activations[i][n].load(row, k_block < K_BLOCKS ? k_block * BLOCK_K : -1);
      }
    }
#pragma unroll
    for (int i = 0; i < WARP_K_BLOCKS * TOKEN_TILES; ++i) activations[i / TOKEN_TILES][i % TOKEN_TILES].prepare();
  }

  // Applies the rows' scales and biases. A down GEMM's inputs are already weighted, so it weighs only its bias.
  INLINE void store(const Slot& slot, const Sums& sums, int first_pair, bf16* out) const {
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES; ++i) {
      const int token = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
      const int row = __shfl_sync(ALL_LANES, output_row, token);
      const float weight = __shfl_sync(ALL_LANES, routing_weight, token);
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; ++tile) {
        const int pair = 8 * tile + lane_id() / 4;
        float v[2];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          v[side] = sums[tile][i / 2][2 * side + i % 2] * FOUR_BIT_SUM_GAIN;
          if constexpr (HAS_ROW_SCALES) v[side] *= slot.scales[side][pair];
          if constexpr (BIASED) v[side] += (GATED ? 1.0f : weight) * slot.biases[side][pair];
        }
        if (row >= 0)
          store_pair(out + i64(row) * (GATED ? N / 2 : N), first_pair + pair, {v[0], v[1]}, GATED ? weight : 1.0f);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    persistent_grouped(Weight weight, const int* tile_count, const int2* tiles, const int* pairs,
                       const float* routing_weights, const bf16* in, int in_stride, bf16* out) {
  const int k_split = warp_id() % SPLIT_K;
  Slot* const ring = rings->slots[warp_id() / SPLIT_K];
  Rows* const ring_rows = rings->rows[warp_id() / SPLIT_K];
  if (k_split == 0 && lane_id() < SLOTS)
    ring[lane_id()].full().init(1 + 32), ring[lane_id()].multiplied().init(SPLIT_K);
  fence_mbarrier_init();
  __syncthreads();
  // The gate-up GEMM holds the down GEMM back until the tiles are known, so that the latter can read them without
  // waiting.
  if (GATED) pdl_wait();
  pdl_launch_dependents();

  const u32 teams = gridDim.x * ROW_WARPS, team = blockIdx.x * ROW_WARPS + warp_id() / SPLIT_K;
  const u32 crew_teams = teams % CREW_TEAMS == 0 ? CREW_TEAMS : 1;
  const u32 crews = teams / crew_teams, crew = team / crew_teams;
  const u32 all_units = __ldcg(tile_count) * TILE_UNITS;
  const auto start_of = [&](u32 crew) { return all_units / crews * crew + all_units % crews * crew / crews; };
  const u32 first_unit = start_of(crew) + team % crew_teams;
  const u32 steps = (start_of(crew + 1) + crew_teams - 1 - first_unit) / crew_teams;
  const auto unit_of = [&](u32 step) { return first_unit + step * crew_teams; };
  const auto expert_of = [&](u32 step) { return step < steps ? __ldcg(&tiles[unit_of(step) / TILE_UNITS].x) : -1; };
  const int first_experts = expert_of(lane_id() % SLOTS);
#pragma unroll 1
  for (u32 step = k_split; step < min(steps, SLOTS); step += SPLIT_K)
    fill(ring[step], ring_rows[step], weight, __shfl_sync(ALL_LANES, first_experts, step), unit_of(step));
  if (!GATED) pdl_wait();

  Tokens tokens;
#pragma unroll 1
  for (u32 step = 0; step < steps; ++step) {
    const u32 unit = unit_of(step);
    if (step == 0 || unit % TILE_UNITS < crew_teams)
      tokens.load(pairs, unit / TILE_UNITS, routing_weights, in, in_stride, k_split);
    Sums sums = {};
    Slot& slot = ring[step % SLOTS];
    Rows& rows = ring_rows[step % SLOTS];
    const bool has_turn = step % SPLIT_K == k_split;
    const int later_expert = has_turn ? expert_of(step + SLOTS) : -1;
    slot.full().wait(step / SLOTS % 2);
#pragma unroll
    for (int i = 0; i < WARP_K_BLOCKS; ++i) {
      const int k_block = i * SPLIT_K + k_split;
      if (K_BLOCKS % SPLIT_K == 0 || k_block < K_BLOCKS) multiply_k_block(rows, k_block, tokens.activations[i], sums);
    }
    if constexpr (SPLIT_K > 1) {
      leave_sums(slot, k_split, sums);
      __syncwarp();
      if (lane_id() == 0) slot.multiplied().arrive();
      if (!has_turn) continue;
      slot.multiplied().wait(step / SLOTS % 2);
      add_up(slot, sums);
    }
    tokens.store(slot, sums, unit % TILE_UNITS * WARP_PAIRS, out);
    __syncwarp();
    if (later_expert >= 0) fill(slot, rows, weight, later_expert, unit_of(step + SLOTS));
  }
}
