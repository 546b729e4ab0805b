// Logprobs: a token's log-probability and rank, and the top tokens, from the raw logits. A block takes a row.
// Constant: MAX_ALTERNATIVES.
#include "common/pdl.cuh"
#include "sampling/logits.cuh"

constexpr int THREADS = 1024;
constexpr int WARPS = THREADS / 32;

struct LogprobsQuery {
  int token;         // -1 for the row's winner
  int alternatives;  // -1 for no report
};

struct LogprobsReport {
  float logprob;
  u32 rank;  // zero if a logit is not finite
  u32 top_tokens[MAX_ALTERNATIVES];
  float top_logprobs[MAX_ALTERNATIVES];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    report_logprobs(LogitRows logits, const LogprobsQuery* queries, const u64* winners, LogprobsReport* reports) {
  pdl_launch_dependents();
  const int row = blockIdx.x;
  const LogprobsQuery query = queries[row];
  pdl_wait();
  if (query.alternatives < 0) return;
  const float chosen = logits.at(row, query.token >= 0 ? query.token : max(winning_token(winners[row]), 0));

  // The best of this thread's tokens that is not yet listed.
  u64 mine = 0;
  float likelier = 0.0f;
  const bool finite = logits.scan(row, 4 * threadIdx.x, 4 * THREADS, [&](int first, float (&values)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) mine = larger(mine, token_key(values[i], first + i)), likelier += values[i] > chosen;
  });
  u64 best = block_largest<THREADS>(finite ? mine : NOT_FINITE);
  const float largest = key_value(best);

  float total = 0.0f;
  logits.scan(row, 4 * threadIdx.x, 4 * THREADS, [&](int, float (&values)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) total += fast_exp2(LOG2_E * (values[i] - largest));
  });
  __shared__ float totals[WARPS], counts[WARPS];
  const float log_total = logf(block_sum(total, totals));
  const u32 rank = 1 + u32(block_sum(likelier, counts));
  LogprobsReport& report = reports[row];
  if (threadIdx.x == 0) report.logprob = chosen - largest - log_total, report.rank = best == NOT_FINITE ? 0 : rank;
  if (best == NOT_FINITE) return;

  for (int place = 0; place < query.alternatives; ++place) {
    if (threadIdx.x == 0) {
      report.top_tokens[place] = key_token(best);
      report.top_logprobs[place] = key_value(best) - largest - log_total;
    }
    // The whole block searches the tokens of the thread that held the best, for that thread's next.
    const int holder = key_token(best) / 4 % THREADS;
    u64 next = 0;
    const int first = 4 * (holder + threadIdx.x / 4 * THREADS) + threadIdx.x % 4;
    for (int token = first; token < logits.vocabulary; token += THREADS * THREADS) {
      const u64 key = token_key(logits.at(row, token), token);
      if (key < best) next = larger(next, key);
    }
    next = block_largest<THREADS>(next);
    if (threadIdx.x == holder) mine = next;
    best = block_largest<THREADS>(mine);
  }
}
