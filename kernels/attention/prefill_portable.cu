// Causal paged prefill attention for GQA and MLA on `cp.async` and `mma.sync`, as in FlashAttention-2, for any card. It
// takes a page of keys at a time.
// Constants: those of `prefill.cuh`.
#include "attention/prefill.cuh"

constexpr int THREADS = 256;
constexpr int PLANE_BYTES = plane_bytes(HEAD_DIM);
constexpr int STAGE_BYTES = plane_bytes(QUERY_DIM + HEAD_DIM);

extern "C" __global__ void __launch_bounds__(THREADS, 1) prefill_portable(BatchParams batch, PrefillParams prefill) {
  extern __shared__ __align__(128) u8 stages[];  // two, each of keys, values and any RoPE keys
  pdl_launch_dependents();
  pdl_wait();
  for (int number = prefill.first_jobs[blockIdx.x]; number >= 0;) {
    const Job job(prefill, number);
    const auto stage_of = [&](int index) { return shared_address(stages) + index % 2 * STAGE_BYTES; };
    const auto load = [&](int index) {
      const KvPage page(batch, prefill, job, index);
      copy_together<2 * PLANE_BYTES, THREADS>(stage_of(index), page.keys);
      if (MLA) copy_together<plane_bytes(QK_ROPE_HEAD_DIM), THREADS>(stage_of(index) + 2 * PLANE_BYTES, page.rope_keys);
      cp_async_commit();
    };
    load(0);
    JobQueries raw;
    load_queries(raw, batch, prefill, job);
    u32 query[QUERY_DIM / 16][4];
    raw.rotate_into(query);

    AttentionState attention(prefill, job);
    for (int index = 0; index < job.pages(); ++index) {
      cp_async_wait<0>();
      __syncthreads();
      if (index + 1 < job.pages()) load(index + 1);
      float scores[PAGE_TOKENS / 2] = {};
      gemm_qk<HEAD_DIM>(scores, query, stage_of(index));
      if (MLA) gemm_qk<QK_ROPE_HEAD_DIM>(scores, query + HEAD_DIM / 16, stage_of(index) + 2 * PLANE_BYTES);
      attention.update(scores, index * PAGE_TOKENS, prefill.scale);
      attention.softmax.rescale(attention.sums);
      u32 probs[PAGE_TOKENS / 16][4];
      pack_probs(probs, scores);
      gemm_pv<HEAD_DIM>(attention.sums, probs, stage_of(index) + PLANE_BYTES);
    }
    attention.store(prefill, job);
    __syncthreads();
    number = job.next;
  }
}
