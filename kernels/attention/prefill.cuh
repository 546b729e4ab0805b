// What the two prefill kernels share. Constants: KV_HEADS, GROUP, HEAD_DIM, and EXPANDED for latent attention, whose
// heads are pairs of planes from `expand` beside the cache's one rotated key.
//
// A *band* is consecutive tokens of a chunk, and some pages of its context. A *job* is a band and a KV head: its 128
// rows are the tokens' query heads of that group. A block stays for a list of jobs.
#pragma once
#include "attention/kv_cache.cuh"
#include "attention/gemms.cuh"
#include "attention/queries.cuh"
#include "attention/softmax.cuh"
#include "attention/batch.cuh"
#include "common/pdl.cuh"

constexpr int QUERY_DIM = HEAD_DIM + (EXPANDED ? ROTARY : 0);
// Whether keys and values are read from `expanded`, which holds only some of a context at a time.
constexpr bool IN_ROUNDS = EXPANDED || FP8_CACHE;

// Keys are counted from the start of the band's first page.
struct alignas(16) Band {
  int first_row, tokens;
  int first_position;
  int keys;            // that any of the tokens sees
  int first_entry;     // of the page tables
  int first_expanded;  // page of `expanded`
  int resumes;         // from `carried`, where earlier pages left their sums
  int finishes;        // or else leaves its own there
};

struct Prefill {
  const Band* bands;
  const int* next_jobs;  // the job that follows each, or -1; a block's first has the block's number
  Rows queries, output;
  const u8 *cache, *expanded;
  float2* carried;
  float scale;
};

struct Job {
  Band band;
  int kv_head, next;

  INLINE Job(const Prefill& prefill, int number)
      : band(prefill.bands[number / KV_HEADS]), kv_head(number % KV_HEADS), next(prefill.next_jobs[number]) {}

  INLINE int pages() const { return ceil_div(band.keys, PAGE_TOKENS); }
};

struct Page {
  const u8 *keys, *rotary_keys, *values;

  INLINE Page(const Step& step, const Prefill& prefill, const Job& job, int index) {
    const i64 cached = step.block_tables[job.band.first_entry + index];
    const i64 page = IN_ROUNDS ? job.band.first_expanded + index : cached;
    keys = (IN_ROUNDS ? prefill.expanded : prefill.cache) + (page * KV_HEADS + job.kv_head) * 2 * plane_bytes(HEAD_DIM);
    rotary_keys = prefill.cache + cached * LATENT_PAGE_BYTES + ROTARY_START;
    values = keys + plane_bytes(HEAD_DIM);
  }
};

// A lane's upper or lower row of a job, in the block's eight multiplying warps. Spare rows repeat the last token.
struct Place {
  int token, row, head;
  bool real;

  INLINE Place(const Job& job, int half) {
    const int index = threadIdx.x % 256 / 32 * 16 + 8 * half + lane_id() / 4;
    real = index / GROUP < job.band.tokens;
    token = min(index / GROUP, job.band.tokens - 1);
    row = job.band.first_row + token;
    head = job.kv_head * GROUP + index % GROUP;
  }
};

using JobQueries = Queries<QUERY_DIM, bool(EXPANDED)>;

INLINE void load_queries(JobQueries& raw, const Step& step, const Prefill& prefill, const Job& job) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Place place(job, half);
    raw.load(half, prefill.queries[place.row] + place.head * QUERY_DIM);
    raw.load_turns(half, step.rotations, place.row);
  }
}

// A lane's share of a job's running state.
struct Attention {
  static constexpr int SUMS = HEAD_DIM / 2;

  Softmax<> softmax;
  float sums[SUMS] = {};
  int last_key[2], seen_by_all;

  INLINE Attention(const Prefill& prefill, const Job& job) {
    seen_by_all = min(job.band.first_position + 1, job.band.keys);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Place place(job, half);
      last_key[half] = min(job.band.first_position + place.token, job.band.keys - 1);
      if (!IN_ROUNDS || !job.band.resumes || !place.real) continue;
      const float2* from = carried(prefill, place);
#pragma unroll
      for (int i = 0; i < SUMS; i += 4) sums[i + 2 * half] = from[i].x, sums[i + 2 * half + 1] = from[i].y;
      softmax.peak[half] = from[SUMS].x, softmax.total[half] = from[SUMS].y;
    }
  }

  template <int COUNT>
  INLINE void weigh(float (&scores)[COUNT], int first_key, float scale) {
    if (first_key + 2 * COUNT > seen_by_all) mask(scores, last_key[0] - first_key, last_key[1] - first_key);
    softmax.weigh(scores, scale);
  }

  INLINE void store(const Prefill& prefill, const Job& job) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Place place(job, half);
      const float factor = __fdividef(1.0f, warp_sum<4>(softmax.total[half]));
      if (!place.real) continue;
      if (!IN_ROUNDS || job.band.finishes) {
        store_sums(prefill.output[place.row] + place.head * HEAD_DIM, sums, half, factor);
      } else {
        float2* to = carried(prefill, place);
#pragma unroll
        for (int i = 0; i < SUMS; i += 4) to[i] = {sums[i + 2 * half], sums[i + 2 * half + 1]};
        to[SUMS] = {softmax.peak[half], softmax.total[half]};
      }
    }
  }

 private:
  static INLINE float2* carried(const Prefill& prefill, const Place& place) {
    return prefill.carried + (i64(place.row) * KV_HEADS * GROUP + place.head) * (SUMS + 4) + lane_id() % 4;
  }
};
