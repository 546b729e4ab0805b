// Top-k routing, by softmax, or with a bias by DeepSeek's grouped sigmoid or its root of softplus. One warp selects one
// token's experts from its router logits, in f32 throughout. Ties go to the lower id.
// Constants: EXPERTS, TOP_K, LOCAL_EXPERTS, SHARED, SIGMOID, SOFTPLUS, GROUPS, KEPT_GROUPS, NORMALISE.
#pragma once
#include "common/warp.cuh"
#include "moe/softplus.cuh"

constexpr int EXPERTS_PER_TOKEN = TOP_K + SHARED;
static_assert(EXPERTS_PER_TOKEN <= 32 && GROUPS <= 32 && EXPERTS % GROUPS == 0);

struct RouterParams {
  const float* logits;
  const float* bias;
  const int* positions;
  int logit_stride;
  int first_local_expert;
  float scale;

  INLINE const float* logits_of(int token) const { return logits + i64(token) * logit_stride; }
};

// Each group of experts gets an aligned run of lanes, and each lane some consecutive experts.
constexpr int lanes_a_group(int lanes = 32) { return lanes * GROUPS <= 32 ? lanes : lanes_a_group(lanes / 2); }
constexpr int GROUP_LANES = lanes_a_group();
constexpr int GROUP_SIZE = EXPERTS / GROUPS;
constexpr int LANE_EXPERTS = ceil_div(GROUP_SIZE, GROUP_LANES);
constexpr u32 EXCLUDED = 0;

// The constructor reads only the bias and the position, so it can run before the logits are ready.
struct TopK {
  int first, count;  // this lane's experts
  float bias[LANE_EXPERTS];
  float scores[LANE_EXPERTS];
  int position;

  INLINE TopK(const RouterParams& router, int token) {
    const int group = lane_id() / GROUP_LANES;
    const int offset = lane_id() % GROUP_LANES * LANE_EXPERTS;
    first = group * GROUP_SIZE + offset;
    count = group < GROUPS ? GROUP_SIZE - offset : 0;
    position = router.positions[token];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) bias[i] = router.bias ? router.bias[min(first + i, EXPERTS - 1)] : 0.0f;
  }

  // Lane k gets the model's id of the token's k-th best expert.
  INLINE int select(const float* logits) {
    u32 keys[LANE_EXPERTS];
    load_logits(logits);
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      scores[i] = score(scores[i]);
      // A NaN stays in the running, so that ids are always in range; it spoils the weights instead.
      keys[i] = i < count ? max(ordered_key(scores[i] + bias[i]), 1u) : EXCLUDED;
    }
    if (KEPT_GROUPS < GROUPS && !in_kept_group(keys)) {
#pragma unroll
      for (int i = 0; i < LANE_EXPERTS; ++i) keys[i] = EXCLUDED;
    }
    return take_best(keys);
  }

  // For the `expert` that `select` gave this lane: its index in this rank's weights, or -1 for another rank's or for
  // padding. Lanes from TOP_K on get the shared experts.
  INLINE int local_index(const RouterParams& router, int expert) const {
    const int local = expert - router.first_local_expert;
    if (position < 0) return -1;
    if (lane_id() >= TOP_K) return LOCAL_EXPERTS + lane_id() - TOP_K;
    return local >= 0 && local < LOCAL_EXPERTS ? local : -1;
  }

  // The routing weight of the `expert` that `select` gave this lane. A shared expert's is one.
  INLINE float weight(const RouterParams& router, int expert) const {
    const bool routed = lane_id() < TOP_K;
    const int owner = expert / GROUP_SIZE * GROUP_LANES + expert % GROUP_SIZE / LANE_EXPERTS;
    float weight = 0.0f;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) {
      const float theirs = __shfl_sync(ALL_LANES, scores[i], owner);
      if (routed && i == expert % GROUP_SIZE % LANE_EXPERTS) weight = theirs;
    }
    const float largest = __shfl_sync(ALL_LANES, weight, 0);
    if (!SIGMOID && !SOFTPLUS && routed) weight = expf(weight - largest);
    if (NORMALISE) weight /= warp_sum(weight) + 1e-20f;
    return position < 0 ? 0.0f : routed ? weight * router.scale : 1.0f;
  }

 private:
  // Every block of a kernel may read these few lines past L1 at once, so L2 gets as few requests as can be.
  INLINE void load_logits(const float* logits) {
    constexpr int TOGETHER = LANE_EXPERTS % 4 == 0 && GROUP_SIZE % 4 == 0 ? 4 : 1;
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; i += TOGETHER) {
      const float* from = logits + min(first + i, EXPERTS - TOGETHER);
      if constexpr (TOGETHER == 4) {
        const float4 v = __ldcg(reinterpret_cast<const float4*>(from));
        scores[i] = v.x, scores[i + 1] = v.y, scores[i + 2] = v.z, scores[i + 3] = v.w;
      } else {
        scores[i] = __ldcg(from);
      }
    }
  }

  // A Newton step rounds as a division would, without the branches that would make a lane's scores wait for each other.
  static INLINE float score(float logit) {
    if (SOFTPLUS) return sqrtf(softplus(logit));
    if (!SIGMOID) return logit;
    const float divisor = 1.0f + expf(logit < -80.0f ? 80.0f : -logit);
    const float guess = __fdividef(1.0f, divisor);
    return fmaf(guess, fmaf(-divisor, guess, 1.0f), guess);
  }

  // A group's score is the sum of its two best.
  static INLINE bool in_kept_group(const u32 (&keys)[LANE_EXPERTS]) {
    u32 best = EXCLUDED, second = EXCLUDED;
#pragma unroll
    for (u32 key : keys) {
      second = max(second, min(best, key));
      best = max(best, key);
    }
#pragma unroll
    for (int offset = 1; offset < GROUP_LANES; offset *= 2) {
      const u32 their_best = __shfl_xor_sync(ALL_LANES, best, offset);
      second = max(max(second, __shfl_xor_sync(ALL_LANES, second, offset)), min(best, their_best));
      best = max(best, their_best);
    }
    const u32 ours = ordered_key(from_ordered_key(best) + (GROUP_SIZE > 1 ? from_ordered_key(second) : 0.0f));
    int ahead = 0;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      const u32 theirs = __shfl_sync(ALL_LANES, ours, group * GROUP_LANES);
      ahead += theirs > ours || (theirs == ours && group < lane_id() / GROUP_LANES);
    }
    return ahead < KEPT_GROUPS;
  }

  // Lane k gets the k-th best expert. Each lane sorts its own first, so that a round only looks at their heads.
  INLINE int take_best(u32 (&keys)[LANE_EXPERTS]) const {
    int ids[LANE_EXPERTS];
#pragma unroll
    for (int i = 0; i < LANE_EXPERTS; ++i) ids[i] = first + i;
#pragma unroll 1
    for (int pass = 0; pass < LANE_EXPERTS; pass += 2) {
#pragma unroll
      for (int comparison = 0; comparison + 1 < LANE_EXPERTS; ++comparison) {
        // The even neighbours, and then the odd.
        const int i = comparison < LANE_EXPERTS / 2 ? 2 * comparison : 2 * (comparison - LANE_EXPERTS / 2) + 1;
        const bool swap = keys[i + 1] > keys[i];
        const u32 key = keys[i];
        const int id = ids[i];
        keys[i] = swap ? keys[i + 1] : key, keys[i + 1] = swap ? key : keys[i + 1];
        ids[i] = swap ? ids[i + 1] : id, ids[i + 1] = swap ? id : ids[i + 1];
      }
    }
    int chosen = 0;
#pragma unroll 1
    for (int round = 0; round < TOP_K; ++round) {
      const u32 best = __reduce_max_sync(ALL_LANES, keys[0]);
      const int winner = __reduce_min_sync(ALL_LANES, u32(keys[0] == best ? ids[0] : EXPERTS));
      if (lane_id() == round) chosen = winner;
      if (ids[0] == winner) {
#pragma unroll
        for (int i = 0; i + 1 < LANE_EXPERTS; ++i) keys[i] = keys[i + 1], ids[i] = ids[i + 1];
        keys[LANE_EXPERTS - 1] = EXCLUDED;
      }
    }
    return chosen;
  }
};
