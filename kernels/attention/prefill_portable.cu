// Causal attention of the chunks' rows on any card, a page of keys at a time. See `prefill.cuh`.
#include "attention/prefill.cuh"

constexpr int THREADS = 256, PLANE_BYTES = plane_bytes(HEAD_DIM), STAGE_BYTES = plane_bytes(QUERY_DIM + HEAD_DIM);

extern "C" __global__ void __launch_bounds__(THREADS, 1) prefill_portable(Step step, Prefill prefill) {
  extern __shared__ __align__(128) u8 stages[];  // two, each of keys, values and any rotary keys
  pdl_launch_dependents();
  pdl_wait();
  for (int number = blockIdx.x; number >= 0;) {
    const Job job(prefill, number);
    const auto stage_of = [&](int index) { return shared_address(stages) + index % 2 * STAGE_BYTES; };
    const auto load = [&](int index) {
      const Page page(step, prefill, job, index);
      copy_together<2 * PLANE_BYTES, THREADS>(stage_of(index), page.keys);
      if (EXPANDED) copy_together<plane_bytes(ROTARY), THREADS>(stage_of(index) + 2 * PLANE_BYTES, page.rotary_keys);
      commit_copies();
    };
    load(0);
    JobQueries raw;
    load_queries(raw, step, prefill, job);
    u32 query[QUERY_DIM / 16][4];
    raw.rotate_into(query);

    Attention attention(prefill, job);
    for (int index = 0; index < job.pages(); ++index) {
      wait_for_copies<0>();
      __syncthreads();
      if (index + 1 < job.pages()) load(index + 1);
      float scores[PAGE_TOKENS / 2] = {};
      add_dots<HEAD_DIM>(scores, query, stage_of(index));
      if (EXPANDED) add_dots<ROTARY>(scores, query + HEAD_DIM / 16, stage_of(index) + 2 * PLANE_BYTES);
      attention.weigh(scores, index * PAGE_TOKENS, prefill.scale);
      attention.softmax.rescale(attention.sums);
      u32 weights[PAGE_TOKENS / 16][4];
      pack_weights(weights, scores);
      add_weighted<HEAD_DIM>(attention.sums, weights, stage_of(index) + PLANE_BYTES);
    }
    attention.store(prefill, job);
    __syncthreads();
    number = job.next;
  }
}
