// The `latency` back end's product: a few tokens against weights that are streamed once.
//
// Weights take the 16-row side of the MMA and tokens its 8 columns. A warp owns some weight rows and every PARTS-th
// 128-byte *step* along them, which it copies through a ring of its own in shared memory. So it needs no barrier until
// the end, and the ring fills while the kernel is still waiting for its inputs. Activations stay bf16.
//
// Rows go in *pairs* that end in one thread: a gate row and its up row when GATED, and otherwise one from each half of
// the warp's rows.
//
// Constants: FORMAT, N, K, GATED; TOKENS a block; ROW_TILES of 8 pairs a warp; ROW_WARPS along the rows; SPLIT_K warps
// and CLUSTER blocks along K; SUMMED, the warps whose sums are added (SPLIT_K, or a multiple); STAGES; TMA.
#pragma once
#include "common/formats.cuh"
#include "common/pdl.cuh"
#include "common/mma.cuh"
#include "gemm/latency/weight_ring.cuh"

constexpr bool FP8 = FORMAT != BF16;
constexpr int ROW_BYTES = FP8 ? K : 2 * K;
constexpr int STEP_COLUMNS = FP8 ? 128 : 64;
constexpr int ALL_STEPS = K / STEP_COLUMNS;
constexpr int PARTS = SPLIT_K * CLUSTER;
constexpr int STEPS = ceil_div(ALL_STEPS, PARTS);
constexpr int WARP_PAIRS = 8 * ROW_TILES;
constexpr int BLOCK_PAIRS = WARP_PAIRS * ROW_WARPS;
constexpr int SIDE_ROWS = GATED ? N / 2 : WARP_PAIRS;  // from a pair's first row to its second
constexpr int WARPS = SUMMED * ROW_WARPS;
constexpr int RING_BYTES = STAGES * 2 * WARP_PAIRS * 128;
constexpr int TOKEN_TILES = ceil_div(TOKENS, 8);

// With fewer than 8 tokens, the MMA's spare columns hold the activations of later steps. One load then serves a
// *round* of steps, and each step keeps only its own columns of the result.
constexpr int ROUND_STEPS = greater(8 / TOKENS, 1);
constexpr int ROUNDS = ceil_div(STEPS, ROUND_STEPS);

static_assert(K % STEP_COLUMNS == 0 && STEPS <= 32, "a lane holds one step's block scale");
static_assert(TOKENS <= 32 * STAGES, "a warp's sums reuse its ring");

// FP8 weights are widened to bf16 times 2^-120. Activations make up most of that, and the scales the rest.
constexpr bf16x2 ACTIVATION_GAIN = 0x6f806f80;  // 2^96
constexpr float SCALE_GAIN = 0x1p24f;

struct StreamShared {
  u8 rings[WARPS][RING_BYTES];
  float2 inbox[CLUSTER > 1 ? TOKENS * BLOCK_PAIRS : 1];
  u64 inbox_barrier, ring_barriers[WARPS][STAGES];
};

extern __shared__ __align__(1024) StreamShared shared[];

// All the groups' rows, which the map sees as one matrix of bytes.
struct Weight {
  const u8* values;
  const float* scales;
};

constexpr int row_of(int pair, int side) { return (GATED ? pair : 2 * pair - pair % WARP_PAIRS) + side * SIDE_ROWS; }

constexpr bool has_row(int pair, int side) {
  return N % (2 * BLOCK_PAIRS) == 0 || (GATED ? pair < N / 2 : row_of(pair, side) < N);
}

// A lane's share of one token's activations for one step, in the order of the weight bytes that the lane reads.
struct Activations {
  static constexpr int WORDS = STEP_COLUMNS / 8;
  bf16x2 words[WORDS];

  static INLINE int column(int word) { return 2 * (lane_id() % 4 * WORDS + word); }
};

class Stream {
 public:
  // For this warp's `part` of the columns. `row_of_token(token)` is that token's input, or null.
  template <typename RowOfToken>
  INLINE Stream(const TensorMap& map, int part, RowOfToken row_of_token)
      : part(part), ring{shared->rings[warp_id()], shared_address(shared->ring_barriers[warp_id()]), map} {
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; ++tile) inputs[tile] = row_of_token(8 * tile + lane_id() / 4 % TOKENS);
    ring.init();
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0)
        inbox_barrier().init(1), inbox_barrier().arrive_expecting(sizeof(shared->inbox)), publish_barriers();
      meet_cluster();
    }
  }

  // Starts the copies of this warp's rows, which begin at `first_pair` of `group`. A kernel that is early spreads them
  // over `clocks`, since a flood of them would triple the latency of the loads that earlier kernels are waiting for.
  INLINE void request_weights(Weight weight, int group, int first_pair, int clocks = 0) {
    ring.aim(weight.values, group * N + row_of(first_pair, 0), (group + 1) * N);
    constexpr int GROUP_SCALES = FORMAT == FP8_BLOCK ? ceil_div(N, SCALE_BLOCK) * ALL_STEPS : N;
    load_scales(weight.scales + group * GROUP_SCALES, first_pair);
    const u32 start = clock(), gap = clocks / (STAGES * WARPS);
#pragma unroll 1
    for (int step = 0; step < STAGES; ++step) {
      while (gap > 0 && u32(clock()) - start < gap * (step * WARPS + threadIdx.x / 32)) __nanosleep(100);
      __syncwarp();
      fetch(step);
    }
  }

  // Starts the loads of the first activations. When they are ready as soon as the weights, ask for them first.
  INLINE void request_inputs() { load_activations(0); }

  // The first column of the step whose activations this lane holds in `round`, or -1 past the end.
  INLINE int round_column(int round) const {
    const int step = round * ROUND_STEPS + (TOKENS < 8 ? lane_id() / 4 / TOKENS : 0);
    return has_step(step) ? (step * PARTS + part) * STEP_COLUMNS : -1;
  }

  // `adjust(round, activations)` may change what was loaded. The loops stay rolled: a launch runs this code once, so
  // fetching it costs more than running it.
  template <typename Adjust>
  INLINE void multiply(Adjust adjust) {
    constexpr bool LOAD_AHEAD = TOKEN_TILES <= 2;
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      Activations current[TOKEN_TILES];
#pragma unroll
      for (int tile = 0; tile < TOKEN_TILES; ++tile) {
        current[tile] = next[tile];
        adjust(round, current[tile]);
#pragma unroll
        for (bf16x2& word : current[tile].words) word = FP8 ? ::multiply(word, ACTIVATION_GAIN) : word;
      }
      if (ROUNDS > 1 && LOAD_AHEAD) load_activations(round + 1);
#pragma unroll 1
      for (int i = 0, step = round * ROUND_STEPS; i < ROUND_STEPS && has_step(step); ++i, ++step) {
        multiply_step(step, i, current);
        __syncwarp();
        if (STEPS > STAGES) fetch(step + STAGES);
      }
      if (ROUNDS > 1 && !LOAD_AHEAD) load_activations(round + 1);
    }
    leave_sums();
  }

  INLINE void multiply() {
    multiply([](int, Activations&) {});
  }

  // For a warp that has nothing to add.
  static INLINE void leave_zeros() {
    for (int i = lane_id(); i < TOKENS * WARP_PAIRS; i += 32) warp_sums(threadIdx.x / 32)[i] = {0.0f, 0.0f};
  }

  // Adds the sums of each run of `SUMMED` warps, and of the cluster's blocks, in a fixed order. Calls
  // `store(token, pair, sums)` with indices that count from the block's first.
  template <typename Store>
  static INLINE void finish(Store store) {
    constexpr int THREADS = 32 * WARPS, RESULTS = TOKENS * BLOCK_PAIRS, SHARE = RESULTS / CLUSTER;
    __syncthreads();
    for (int i = threadIdx.x; i < RESULTS; i += THREADS) {
      const int token = i / BLOCK_PAIRS, pair = i % BLOCK_PAIRS;
      const float2* first = warp_sums(pair / WARP_PAIRS * SUMMED) + place_of(token, pair % WARP_PAIRS);
      const float2 sums = add_up<SUMMED, RING_BYTES / sizeof(float2)>(first);
      if constexpr (CLUSTER == 1) {
        store(token, pair, sums);
      } else {
        send_to_block(i / SHARE, shared_address(shared->inbox + rank_in_cluster() * SHARE + i % SHARE), sums,
                      inbox_barrier());
      }
    }
    if constexpr (CLUSTER > 1) {
      inbox_barrier().wait(0);
      for (int i = threadIdx.x; i < SHARE; i += THREADS) {
        const int result = rank_in_cluster() * SHARE + i;
        store(result / BLOCK_PAIRS, result % BLOCK_PAIRS, add_up<CLUSTER, SHARE>(shared->inbox + i));
      }
    }
  }

  // In place of `finish` where no sums are added: this warp writes its own to the first `tokens` rows, four at a time.
  static INLINE void store_unsplit(bf16* rows, int first_pair, int tokens) {
    __syncwarp();
#pragma unroll 2
    for (int i = 4 * lane_id(); i < tokens * WARP_PAIRS; i += 4 * 32) {
      const int token = i / WARP_PAIRS, pair = i % WARP_PAIRS;
      const float4* sums = (const float4*)(warp_sums(threadIdx.x / 32) + place_of(token, pair));
      const float4 low = sums[0], high = sums[1];
      bf16* to = rows + token * N + row_of(first_pair, 0) + pair;
      *(uint2*)to = {pack(low.x, low.z), pack(high.x, high.z)};
      *(uint2*)(to + SIDE_ROWS) = {pack(low.y, low.w), pack(high.y, high.w)};
    }
  }

 private:
  const int part;
  WeightRing<TMA, WARP_PAIRS, SIDE_ROWS, ROW_BYTES, STAGES> ring;
  const bf16* inputs[TOKEN_TILES];
  Activations next[TOKEN_TILES];
  // Block scales: of each side of the pairs, for the step that has this lane's number. Row scales: of this lane's rows.
  float scales[FORMAT == FP8_ROW ? ROW_TILES : 1][2];
  float sums[ROW_TILES][TOKEN_TILES][4] = {};

  static INLINE Barrier inbox_barrier() { return {shared_address(&shared->inbox_barrier)}; }

  INLINE bool has_step(int step) const {
    return step < STEPS && (ALL_STEPS % PARTS == 0 || step * PARTS + part < ALL_STEPS);
  }

  INLINE void fetch(int step) const { ring.fetch(step, (step * PARTS + part) * 128, has_step(step)); }

  INLINE void load_scales(const float* from, int first_pair) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if constexpr (FORMAT == FP8_BLOCK) {
        const int at = row_of(first_pair, side) / SCALE_BLOCK * ALL_STEPS + lane_id() * PARTS + part;
        scales[0][side] = has_step(lane_id()) && has_row(first_pair, side) ? load_constant(from + at) : 0.0f;
      } else if constexpr (FORMAT == FP8_ROW) {
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; ++tile) {
          const int pair = first_pair + 8 * tile + lane_id() / 4;
          scales[tile][side] = has_row(pair, side) ? load_constant(from + row_of(pair, side)) : 0.0f;
        }
      }
    }
  }

  INLINE void load_activations(int round) {
    const int column = round_column(round);
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; ++tile) {
#pragma unroll
      for (int word = 0; word < Activations::WORDS; word += 4) {
        const uint4 v = load_or_zero(inputs[tile] + column + Activations::column(word), inputs[tile] && column >= 0);
        bf16x2* words = next[tile].words + word;
        words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
      }
    }
  }

  INLINE void multiply_step(int step, int step_in_round, const Activations (&activations)[TOKEN_TILES]) {
    const u8* stage = ring.wait<(STEPS > STAGES)>(step);
    float scale[2] = {1.0f, 1.0f};
    if constexpr (FORMAT == FP8_BLOCK) {
      scale[0] = __shfl_sync(ALL_LANES, scales[0][0], step);
      scale[1] = GATED ? __shfl_sync(ALL_LANES, scales[0][1], step) : scale[0];
    }
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; ++tile) {
      float partial[TOKEN_TILES][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u8* row = stage + ring.offset(8 * tile + lane_id() / 4, lane_id() % 4 * 2 + half);
        multiply_chunk(*(const uint4*)row, *(const uint4*)(row + WARP_PAIRS * 128), half, activations, partial);
      }
#pragma unroll
      for (int n = 0; n < TOKEN_TILES; ++n) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const bool ours = TOKENS >= 8 || (lane_id() % 4 * 2 + c % 2) / TOKENS == step_in_round;
          if (ours) sums[tile][n][c] += scale[c / 2] * partial[n][c];
        }
      }
    }
  }

  // Any order of columns will do, as long as weights and activations share it.
  static INLINE void multiply_chunk(uint4 first, uint4 second, int half, const Activations (&activations)[TOKEN_TILES],
                                    float (&partial)[TOKEN_TILES][4]) {
    constexpr int MMAS = Activations::WORDS / 4;
    const u32 x[] = {first.x, first.y, first.z, first.w}, y[] = {second.x, second.y, second.z, second.w};
#pragma unroll
    for (int i = 0; i < MMAS; ++i) {
      u32 a[4];
      if constexpr (FP8) {
        a[0] = shift_e4m3<0>(x[i]), a[1] = shift_e4m3<0>(y[i]), a[2] = shift_e4m3<1>(x[i]), a[3] = shift_e4m3<1>(y[i]);
      } else {
        a[0] = x[2 * i], a[1] = y[2 * i], a[2] = x[2 * i + 1], a[3] = y[2 * i + 1];
      }
      const int word = 2 * (half * MMAS + i);
#pragma unroll
      for (int n = 0; n < TOKEN_TILES; ++n)
        mma_bf16(partial[n], a, activations[n].words[word], activations[n].words[word + 1]);
    }
  }

  // float2 [TOKENS, WARP_PAIRS], over the warp's ring.
  static INLINE float2* warp_sums(int warp) { return (float2*)shared->rings[warp]; }

  // Runs of four pairs trade places, or a quad's stores would all meet in one bank.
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
          // Gathers a token's columns from the round's steps.
          if (TOKENS <= 4) c[i] += __shfl_xor_sync(ALL_LANES, c[i], 2);
          if (TOKENS <= 2) c[i] += __shfl_xor_sync(ALL_LANES, c[i], 1);
          if (FP8) c[i] *= SCALE_GAIN;
          if constexpr (FORMAT == FP8_ROW) c[i] *= scales[tile][i / 2];
        }
#pragma unroll
        for (int i = 0; i < lesser(TOKENS, 2); ++i) {
          const int token = 8 * n + first_token + i;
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

INLINE void put(bf16& to, float value) { to = to_bf16(value); }
INLINE void put(float& to, float value) { to = value; }

// Writes one pair's result to a token's row: SwiGLU's value when GATED, and otherwise both.
template <typename Value>
INLINE void store_pair(Value* row, int pair, float2 sums, float gain) {
  if (has_row(pair, 0)) put(row[row_of(pair, 0)], gain * (GATED ? swiglu(sums.x, sums.y) : sums.x));
  if (!GATED && has_row(pair, 1)) put(row[row_of(pair, 1)], gain * sums.y);
}
