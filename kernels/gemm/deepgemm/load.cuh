// The loader warps, which keep the ring full.
#pragma once
#include "gemm/deepgemm/block.cuh"

// On a stage's `full` barrier: the weights, each of their scales, and the input.
constexpr int LOADER_ARRIVALS = 1 + SCALE_RUNS + (GATHERS ? WARPGROUP : 1);

// One warp loads a job's weights. Blocks that share them each load one half for both.
struct WeightLoader {
  const TensorMap& map;
  const Job& job;
  int rows[2];
  const float* scales;
  Keep keep;

  INLINE WeightLoader(const TensorMap& map, const Gemm& product, const Tokens& tokens, const Job& job)
      : map(map), job(job) {
    // Few tokens read a weight once, so it need not push anything else out of L2.
    keep = !GROUPED && tokens.tile_count() * TILE_TOKENS <= 128 ? Keep::BRIEFLY : Keep::NORMALLY;
    const int group = job.tokens.group;
    for (int half = 0; half < 2; ++half) {
      rows[half] = group * product.n + product.weight_row(job.column_tile, half * HALF_ROWS);
    }
    scales = product.block_scales(group, product.weight_row(job.column_tile, lane_id() * SCALE_RUN));
  }

  INLINE void load(const Stages& stages, int step) const {
    constexpr int HALF_BYTES = HALF_ROWS * STEP_BYTES;
    const u32 to = shared_address(stages.weights());
    if (elect_one()) {
      stages.full().arrive_expecting(2 * HALF_BYTES);
      if (job.shares_weights) {
        const int half = blockIdx.x % 2;
        broadcast_tile<2>(to + half * HALF_BYTES, map, stages.full(), step * STEP_BYTES, half ? rows[1] : rows[0]);
      } else {
        load_tile(to, map, stages.full(), step * STEP_BYTES, rows[0], keep);
        load_tile(to + HALF_BYTES, map, stages.full(), step * STEP_BYTES, rows[1], keep);
      }
    }
    if (lane_id() < SCALE_RUNS) {
      copy_scale(shared_address(stages.weight_scales()) + 4 * lane_id(), scales + step);
      stages.full().arrive_after_copies();
    }
  }
};

INLINE void load_input(const TensorMap& map, const Gemm& product, const Job& job, const Stages& stages, int step) {
  const u32 scale_bytes = FP8_INPUT && job.tokens.count > 0 ? ceil_div(job.tokens.count, 4) * 16 : 0;
  const float* scales = product.input_scales + step * product.input_scale_stride + job.tokens.first;
  if (!elect_one()) return;
  stages.full().arrive_expecting(INPUT_BYTES + scale_bytes);
  load_tile(shared_address(stages.input()), map, stages.full(), step * STEP_BYTES, job.tokens.first);
  if (scale_bytes > 0) load_bytes(shared_address(stages.input_scales()), scales, scale_bytes, stages.full());
}

// The copy engine cannot pick rows, so a warpgroup picks each row's token out of the input, eight threads to a row.
// Rows of padding keep whatever the stage held, since no other row's result depends on them.
struct Gatherer {
  static constexpr int PASSES = TILE_TOKENS / 16;

  const Gemm& product;
  const int thread = threadIdx.x % WARPGROUP;
  int first_chunks[PASSES];  // of 16 bytes; negative for padding
  int scale_token;

  INLINE Gatherer(const Gemm& product, const Tokens& tokens, TokenTile tile) : product(product) {
    const auto token_of = [&](int row) { return row < tile.count ? tokens.input_row(tile.first + row) : -1; };
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      first_chunks[pass] = token_of(16 * pass + thread / 8) * (product.input_stride / 16);
    }
    scale_token = FP8_INPUT ? token_of(thread) : -1;
  }

  INLINE void load(const Stages& stages, int step) const {
    const u32 to = shared_address(stages.input()) + swizzled(thread / 8, thread % 8);
    const uint4* input = reinterpret_cast<const uint4*>(product.input);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const u32 chunk = u32(first_chunks[pass]) + 8 * step + thread % 8;
      if (first_chunks[pass] >= 0) copy_async(to + pass * 16 * STEP_BYTES, input + chunk);
    }
    const float* scales = product.input_scales + step * product.input_scale_stride;
    if (scale_token >= 0) copy_scale(shared_address(stages.input_scales()) + 4 * thread, scales + scale_token);
    stages.full().arrive_after_copies();
  }
};

template <typename Fill>
INLINE void fill_stages(const Job& job, Stages& stages, Fill fill) {
#pragma unroll 1
  for (int step = job.first_step; step < job.end_step; ++step, stages.advance()) {
    stages.wait_until_empty();
    fill(step);
  }
}

// The other block's last releases must land before this one ends, or the card faults. `meet_cluster` overtakes them.
INLINE void wait_for_last_releases(Stages& stages) {
#pragma unroll 1
  for (int i = 0; i < STAGES; ++i, stages.advance()) stages.wait_until_empty();
}

INLINE void load(const TensorMap& input_map, const TensorMap& weight_map, const Gemm& product, const Tokens& tokens,
                 Stages stages) {
  const int warp = warp_id() - MATH_WARPS;
  // A dense product's weights fill the ring while the kernel before it still runs.
  if (GROUPED || warp != 0) pdl_wait();
  if (GATHERS) {
    for_each_job(product, tokens, [&](const Job& job) {
      const WeightLoader weights(weight_map, product, tokens, job);
      const Gatherer input(product, tokens, job.tokens);
      fill_stages(job, stages, [&](int step) {
        if (warp == 0) weights.load(stages, step);
        input.load(stages, step);
      });
    });
  } else if (warp == 0) {
    for_each_job(product, tokens, [&](const Job& job) {
      const WeightLoader weights(weight_map, product, tokens, job);
      fill_stages(job, stages, [&](int step) { weights.load(stages, step); });
    });
  } else if (warp == 1) {
    for_each_job(product, tokens, [&](const Job& job) {
      fill_stages(job, stages, [&](int step) { load_input(input_map, product, job, stages, step); });
    });
  }
  commit_copies();
  wait_for_copies<0>();
  if (CLUSTER > 1 && warp == 0) wait_for_last_releases(stages);
}
