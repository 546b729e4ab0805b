// How a row's selected tokens reach the ring of `kernel.cuh`, 64 to a stage. TMA cannot gather them, so each warpgroup
// that sums copies its own columns with `cp.async`, eight lanes to a token.
#pragma once
#include "attention/mla_wide/block.cuh"
#include "attention/paged_plane.cuh"

// Every copying thread arrives, and the loader once more for the `PageWork` that it has listed.
constexpr int GATHER_ARRIVALS = 32 * VALUE_WARPS + 1;

// The rows of the KV cache that this lane copies of one stage, or -1 for zeros.
struct SelectedRows {
  static constexpr int PASS_TOKENS = WARPGROUP / 8, PASSES = PAGE_TOKENS / PASS_TOKENS;

  int cache_rows[PASSES] = {};

  static INLINE u32 first_token() { return threadIdx.x % WARPGROUP / 8; }

  INLINE void load(const BatchParams& batch, const PageWork& work) {
    const int* own = batch.block_tables + (work.first_listed + first_token());
    const int last = work.last_key - int(first_token());
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      cache_rows[pass] = pass * PASS_TOKENS <= last ? own[pass * PASS_TOKENS] : -1;
    }
  }

  INLINE void gather(Shared& shared, const u8* cache, u32 index, int warpgroup) const {
    const Stage& stage = shared.stages[index % STAGES];
    const int piece = lane_id() % 8;
    const u32 own_atoms = warpgroup * plane_bytes(COLUMNS, 8);
    const u32 latents = shared_address(stage.latents) + own_atoms + piece_offset<KV_LORA_RANK>(first_token(), piece);
    const u32 keys = shared_address(stage.keys) + piece_offset<QK_ROPE_HEAD_DIM>(first_token(), piece);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const bool is_real = cache_rows[pass] >= 0;
      const u32 row = max(cache_rows[pass], 0);
      const u8* page = cache + i64(row / PAGE_TOKENS) * MLA_PAGE_BYTES;
      const u8* from = HAS_ROPE_KEYS ? page + (own_atoms + piece_offset<KV_LORA_RANK>(row % PAGE_TOKENS, piece))
                                     : cache + i64(row) * KIB + 16 * (warpgroup * (COLUMNS / PIECE) + piece);
      const u32 to = latents + plane_bytes(KV_LORA_RANK, pass * PASS_TOKENS);
#pragma unroll
      for (int atom = 0; atom < COLUMNS / (8 * PIECE); ++atom) {
        cp_async(to + atom * ATOM_BYTES, from + atom * (HAS_ROPE_KEYS ? ATOM_BYTES : 8 * 16), is_real);
      }
      if (!HAS_ROPE_KEYS || warpgroup != TRAILING) continue;
      cp_async(keys + plane_bytes(QK_ROPE_HEAD_DIM, pass * PASS_TOKENS),
               page + ROPE_KEYS_START + piece_offset<QK_ROPE_HEAD_DIM>(row % PAGE_TOKENS, piece), is_real);
    }
    shared.landed.of(index).cp_async_arrive();
  }
};

// The loader lists each page's work some turns before it is gathered.
// It also brings a new row's queries into L2, since the scorers can do nothing else while they load those.
INLINE void list_work(Shared& shared, const BatchParams& batch, const bf16* absorbed, u32 index) {
  const PageWork work(batch, shared.ahead);
  shared.work_of(index) = work;
  if (index > 0 && shared.ahead.first_token == 0) {
    prefetch_l2(absorbed + i64(work.first_query) * WIDTH, plane_bytes(WIDTH, work.queries));
  }
  shared.ahead.advance(batch);
}

// Refills a warpgroup's part of a stage once all its readers have left it, and starts to load the next turn's rows.
INLINE void turn_gathered_ring(Shared& shared, const BatchParams& batch, const bf16* absorbed, const u8* cache,
                               u32 index, int count, int warpgroup, SelectedRows& selected) {
  if (int(index) + STAGES >= count) return;
  if (warpgroup == TRAILING) {
    named_barrier_sync<2 * WARPGROUP>(SUMMED + index % STAGES);
  } else {
    named_barrier_arrive<2 * WARPGROUP>(SUMMED + index % STAGES);
    named_barrier_sync<WARPGROUP>(AMONG_SUMMERS);
  }
  selected.gather(shared, cache, index + STAGES, warpgroup);
  if (int(index) + STAGES + 1 < count) selected.load(batch, shared.work_of(index + STAGES + 1));
  if (threadIdx.x == LOADER) {
    if (int(index) + WORK_SLOTS < count) list_work(shared, batch, absorbed, index + WORK_SLOTS);
    shared.landed.of(index + STAGES).arrive();
  }
  __syncwarp();
}
