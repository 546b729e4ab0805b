// What the two FlashAttention-style prefill kernels share.
// Constants: KV_HEADS, GQA_GROUP, HEAD_DIM, ROTARY_DIM, SINKS; WINDOW, or zero for none; and MLA, where K and V come
// from `mla_expand.cu` and all heads share the KV cache's RoPE key.
//
// A *query tile* is consecutive tokens of a prefill chunk, and some pages of their context. A *job* is a query tile and
// a KV head: its 128 rows are those tokens' query heads for that KV head. The kernels are persistent: a block works
// through a list of jobs that the host has scheduled.
#pragma once
#include "attention/kv_cache.cuh"
#include "attention/gemms.cuh"
#include "attention/queries.cuh"
#include "attention/softmax.cuh"
#include "attention/batch.cuh"
#include "common/pdl.cuh"

constexpr int QUERY_DIM = HEAD_DIM + (MLA ? QK_ROPE_HEAD_DIM : 0);
// Whether K and V are read from `expanded`, which holds one context chunk at a time.
constexpr bool CHUNKED_CONTEXT = MLA || FP8_KV_CACHE;

// Positions and keys are counted from the start of the tile's first page.
struct alignas(16) QueryTile {
  int first_row, tokens;
  int first_position;
  int keys;            // how many the last token sees
  int first_entry;     // index into the block tables
  int first_expanded;  // page of `expanded`
  int resumes_at;      // the row of `carried` where the context chunk before left its state, or -1
  int leaves_at;       // the row of `carried` for its own state, or -1 to write the output
};

struct PrefillParams {
  const QueryTile* query_tiles;
  const int* first_jobs;  // of each block
  const int* next_jobs;   // the job that follows each, or -1
  i64 cluster;            // 2 if a cluster's blocks have jobs with the same keys, and so share their loads
  StridedRows queries, output;
  const u8 *cache, *expanded;
  float2* carried;
  float scale;  // of the scores, with log2(e) and the keys' scale in it
  float value_scale;
  const float* sinks;
};

struct Job {
  QueryTile tile;
  int kv_head, next;

  INLINE Job(const PrefillParams& prefill, int number)
      : tile(prefill.query_tiles[number / KV_HEADS]), kv_head(number % KV_HEADS), next(prefill.next_jobs[number]) {}

  INLINE int pages() const { return ceil_div(tile.keys, PAGE_TOKENS); }
};

struct KvPage {
  const u8 *keys, *rope_keys, *values;

  INLINE KvPage(const BatchParams& batch, const PrefillParams& prefill, const Job& job, int index) {
    const i64 cached = batch.block_tables[job.tile.first_entry + index];
    const i64 page = CHUNKED_CONTEXT ? job.tile.first_expanded + index : cached;
    keys = (CHUNKED_CONTEXT ? prefill.expanded : prefill.cache) +
           (page * KV_HEADS + job.kv_head) * 2 * plane_bytes(HEAD_DIM);
    rope_keys = prefill.cache + cached * MLA_PAGE_BYTES + ROPE_KEYS_START;
    values = keys + plane_bytes(HEAD_DIM);
  }
};

// A lane's upper or lower row of a job, in the block's eight math warps. Spare rows repeat the last token.
struct QueryRow {
  int token, row, head;
  bool real;

  INLINE QueryRow(const Job& job, int half) {
    const int index = threadIdx.x % 256 / 32 * 16 + 8 * half + lane_id() / 4;
    real = index / GQA_GROUP < job.tile.tokens;
    token = min(index / GQA_GROUP, job.tile.tokens - 1);
    row = job.tile.first_row + token;
    head = job.kv_head * GQA_GROUP + index % GQA_GROUP;
  }
};

using JobQueries = Queries<QUERY_DIM, ROTARY_DIM, bool(MLA)>;

INLINE void load_queries(JobQueries& raw, const BatchParams& batch, const PrefillParams& prefill, const Job& job) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const QueryRow query_row(job, half);
    raw.load(half, prefill.queries[query_row.row] + query_row.head * QUERY_DIM);
    raw.load_cos_sin(half, batch.rotations, query_row.row);
  }
}

// A lane's share of a job's online softmax and output accumulators.
struct AttentionState {
  static constexpr int SUMS = HEAD_DIM / 2;

  OnlineSoftmax<> softmax;
  float sums[SUMS] = {};
  int window_start[2], last_key[2], seen_by_all;

  INLINE AttentionState(const PrefillParams& prefill, const Job& job) {
    seen_by_all = min(job.tile.first_position + 1, job.tile.keys);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow query_row(job, half);
      window_start[half] = job.tile.first_position + query_row.token + 1 - WINDOW;
      last_key[half] = min(job.tile.first_position + query_row.token, job.tile.keys - 1);
      if (!CHUNKED_CONTEXT || job.tile.resumes_at < 0 || !query_row.real) continue;
      const float2* from = carried(prefill, job.tile.resumes_at, query_row);
#pragma unroll
      for (int i = 0; i < SUMS; i += 4) sums[i + 2 * half] = from[i].x, sums[i + 2 * half + 1] = from[i].y;
      softmax.row_max[half] = from[SUMS].x, softmax.row_sum[half] = from[SUMS].y;
    }
  }

  template <int COUNT>
  INLINE void update(float (&scores)[COUNT], int first_key, float scale) {
    if (first_key + 2 * COUNT > seen_by_all) causal_mask(scores, last_key[0] - first_key, last_key[1] - first_key);
    if (WINDOW) window_mask(scores, window_start[0] - first_key, window_start[1] - first_key);
    softmax.update(scores, scale);
  }

  INLINE void store(const PrefillParams& prefill, const Job& job) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const QueryRow query_row(job, half);
      float total = warp_sum<4>(softmax.row_sum[half]);
      if (SINKS) total += sink_term(prefill.sinks[query_row.head], softmax.row_max[half]);
      const float factor = __fdividef(FP8_KV_CACHE ? prefill.value_scale : 1.0f, total);
      if (!query_row.real) continue;
      if (job.tile.leaves_at < 0) {
        store_sums(prefill.output[query_row.row] + query_row.head * HEAD_DIM, sums, half, factor);
      } else {
        float2* to = carried(prefill, job.tile.leaves_at, query_row);
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) to[i] = {sums[i + 2 * half], sums[i + 2 * half + 1]};
        to[SUMS] = {softmax.row_max[half], softmax.row_sum[half]};
      }
    }
  }

 private:
  static INLINE float2* carried(const PrefillParams& prefill, int first_row, const QueryRow& query_row) {
    const i64 head = i64(first_row + query_row.token) * KV_HEADS * GQA_GROUP + query_row.head;
    return prefill.carried + head * (SUMS + 4) + lane_id() % 4;
  }
};
