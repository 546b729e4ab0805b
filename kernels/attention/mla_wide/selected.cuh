// How a row's selected tokens reach the ring of `kernel.cuh`, 64 to a stage. TMA cannot gather them, so each
// of the VALUE_WARPS warps copies eight with `cp.async`, eight lanes to a token.
#pragma once
#include "attention/mla_wide/block.cuh"
#include "attention/paged_plane.cuh"

// Every copying thread arrives, and the loader once more for the stage's `PageWork`.
constexpr int GATHER_ARRIVALS = 32 * VALUE_WARPS + 1;

// The rows of the KV cache that this lane copies of one stage, or -1 for zeros.
struct SelectedRows {
  int cache_rows[2] = {};

  static INLINE int token(int half) { return (threadIdx.x - LOADER) / 32 * 8 + 4 * half + lane_id() / 8; }

  INLINE void load(const BatchParams& batch, const PageWork& work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      cache_rows[half] = token(half) <= work.last_key ? batch.block_tables[work.first_listed + token(half)] : -1;
    }
  }

  INLINE void gather(Shared& shared, const u8* cache, u32 index) const {
    const Stage& stage = shared.stages[index % STAGES];
    const int piece = lane_id() % 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool is_real = cache_rows[half] >= 0;
      const u32 row = max(cache_rows[half], 0);
      const u8* page = cache + i64(row / PAGE_TOKENS) * MLA_PAGE_BYTES;
      const u8* from = HAS_ROPE_KEYS ? page + piece_offset<KV_LORA_RANK>(row % PAGE_TOKENS, piece)
                                     : cache + i64(row) * KIB + 16 * piece;
      const u32 to = shared_address(stage.latents) + piece_offset<KV_LORA_RANK>(token(half), piece);
#pragma unroll
      for (int atom = 0; atom < KV_LORA_RANK / (8 * PIECE); ++atom) {
        cp_async(to + atom * ATOM_BYTES, from + atom * (HAS_ROPE_KEYS ? ATOM_BYTES : 8 * 16), is_real);
      }
      if (!HAS_ROPE_KEYS) continue;
      cp_async(shared_address(stage.keys) + piece_offset<QK_ROPE_HEAD_DIM>(token(half), piece),
               page + ROPE_KEYS_START + piece_offset<QK_ROPE_HEAD_DIM>(row % PAGE_TOKENS, piece), is_real);
    }
    shared.landed.of(index).cp_async_arrive();
    if (threadIdx.x == LOADER) shared.landed.of(index).arrive();
  }
};

// The loader lists each stage's work a turn before it is gathered, so that its rows can load during that turn's MMAs.
INLINE void list_work(Shared& shared, const BatchParams& batch, u32 index) {
  shared.work_of(index) = {batch, shared.ahead};
  shared.ahead.advance(batch);
}

// Refills a stage once both warpgroups have left it.
INLINE void turn_gathered_ring(Shared& shared, const BatchParams& batch, const u8* cache, u32 index, int count,
                               const SelectedRows& selected) {
  if (int(index) + STAGES >= count) return;
  named_barrier_sync<32 * VALUE_WARPS>(AMONG_SUMMERS);
  selected.gather(shared, cache, index + STAGES);
  if (threadIdx.x == LOADER && int(index) + WORK_SLOTS < count) list_work(shared, batch, index + WORK_SLOTS);
  __syncwarp();
}
