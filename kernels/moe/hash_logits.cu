// Hash routing. It rewrites a token's logits so that each expert's score is multiplied by the number of times that
// `table` [token id, TOP_K] lists it. Top-k then needs no token ids, even on a rank that the token is dispatched to.
// Constants: EXPERTS, TOP_K. A block takes a token.
#include "common/pdl.cuh"
#include "moe/softplus.cuh"

extern "C" __global__ void hash_logits(const int* token_ids, const float* table, float* all_logits, int stride) {
  pdl_launch_dependents();
  pdl_wait();
  const float* listed = table + i64(token_ids[blockIdx.x]) * TOP_K;
  float* logits = all_logits + i64(blockIdx.x) * stride;
  for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) {
    int times = 0;
#pragma unroll
    for (int k = 0; k < TOP_K; ++k) times += listed[k] == expert;
    if (times == 1) continue;
    const float squared_score = times * times * softplus(logits[expert]);
    logits[expert] = times == 0 ? -infinity() : squared_score + logf(-expm1f(-squared_score));
  }
}
