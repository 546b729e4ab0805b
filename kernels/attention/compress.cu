// Makes the entry of each run that one of the rows ends, as `Compressor` in Rust describes. An entry of KV is a row of
// one KiB, and an indexer's keys are a plane. Constants: WIDTH, CHANNELS, RATIO. A block takes a row, a thread a piece.
#include "attention/batch.cuh"
#include "attention/paged_plane.cuh"
#include "attention/rope.cuh"
#include "common/pdl.cuh"

constexpr int PIECES = WIDTH / PIECE;
constexpr int WARPS = ceil_div(PIECES, 32);
constexpr int FIRST_ROTARY_PIECE = PIECES - QK_ROPE_HEAD_DIM / PIECE;
constexpr int SPAN = RATIO * CHANNELS / WIDTH;

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    compress(BatchParams batch, u8* pages, PagedPlane pending, PagedPlane entries, const float* position_bias,
             const float* norm, float epsilon, const float* frequencies) {
  __shared__ float warp_squares[WARPS];
  pdl_launch_dependents();
  const int slot = batch.slots[blockIdx.x];
  const int end = batch.positions[blockIdx.x] + 1;
  const int piece = threadIdx.x % PIECES;  // spare lanes repeat the others
  pdl_wait();
  if (end == 0 || end % RATIO != 0) return;

  // An online softmax in each channel.
  float largest[PIECE], totals[PIECE] = {}, values[PIECE] = {};
#pragma unroll
  for (float& gate : largest) gate = -infinity();
#pragma unroll 4
  for (int token = max(end - SPAN, 0); token < end; ++token) {
    const int column = PIECE * piece + (token < end - RATIO ? 0 : CHANNELS - WIDTH);
    const bf16* plane = reinterpret_cast<const bf16*>(pages + i64(pending.start(slot, token)) * KIB);
    const bf16* kept = plane + token % PAGE_TOKENS * 2 * CHANNELS + column;
    float own[PIECE], gates[PIECE];
    unpack(load_piece(kept, 0), own);
    unpack(load_piece(kept + CHANNELS, 0), gates);
#pragma unroll
    for (int i = 0; i < PIECE; ++i) {
      const float gate = LOG2_E * (gates[i] + position_bias[token % RATIO * CHANNELS + column + i]);
      const float raised = fmaxf(largest[i], gate);
      const float correction = fast_exp2(largest[i] - raised), weight = fast_exp2(gate - raised);
      largest[i] = raised;
      totals[i] = totals[i] * correction + weight;
      values[i] = values[i] * correction + weight * own[i];
    }
  }

  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < PIECE; ++i) values[i] = __fdividef(values[i], totals[i]), squares += values[i] * values[i];
  const float factor = rsqrtf(block_sum(threadIdx.x < PIECES ? squares : 0.0f, warp_squares) / WIDTH + epsilon);
#pragma unroll
  for (int i = 0; i < PIECE; ++i) values[i] *= factor * norm[PIECE * piece + i];

  // A warp works the angles out together, a pair to each lane.
  float own_sine, own_cosine;
  sincosf((end - RATIO) * frequencies[lane_id()], &own_sine, &own_cosine);
  CosSin<4> cos_sin;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int pair = 4 * max(piece - FIRST_ROTARY_PIECE, 0) + 2 * i;
    cos_sin.two[i] = {__shfl_sync(ALL_LANES, own_cosine, pair), __shfl_sync(ALL_LANES, own_sine, pair),
                      __shfl_sync(ALL_LANES, own_cosine, pair + 1), __shfl_sync(ALL_LANES, own_sine, pair + 1)};
  }
  if (piece >= FIRST_ROTARY_PIECE) rotate_interleaved(values, cos_sin);

  const uint4 stored = stored_order(pack(values));
  const int entry = (end - 1) % PAGE_TOKENS / RATIO;
  const u32 offset = WIDTH == INDEX_HEAD_DIM ? piece_offset<WIDTH>(entry, piece) : entry * KIB + 16 * piece;
  if (threadIdx.x < PIECES)
    *reinterpret_cast<uint4*>(pages + i64(entries.start(slot, end - 1)) * KIB + offset) = stored;
}
