// An all-gather in place: each rank has made its share of some rows, and gets the others'. The whole grid must be
// resident.
// Constants: RANKS, SHARES_CARD; WIDTH, the model's. Senders take turns in the inbox by rows of that width, as in the
// all-reduce.
#include "common/pdl.cuh"
#include "comm/shares.cuh"

constexpr int THREADS = 512;
constexpr int RUN = WIDTH / 8;

// A row travels as `value_places` places of 16 bytes, and then any FP8 scales, four to a place.
struct GatheredRows {
  u8* values;
  u32* scales;  // [scale_count, scale_stride]
  int stride;   // in bytes
  int value_places;
  int scale_count, scale_stride;
  // Whether a word may hold the inbox's mark for none. A place then carries only two words, cut in halves.
  i64 has_any_bits;

  INLINE int places() const { return value_places + ceil_div(scale_count, 4); }

  INLINE uint4 load(int row, int place) const {
    if (place >= value_places) {
      u32 four[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] = *scale(row, place, i);
      return {four[0], four[1], four[2], four[3]};
    }
    if (!has_any_bits) return reinterpret_cast<const uint4*>(values + i64(row) * stride)[place];
    const uint2 two = reinterpret_cast<const uint2*>(values + i64(row) * stride)[place];
    return {two.x & 0xffff, two.x >> 16, two.y & 0xffff, two.y >> 16};
  }

  INLINE void store(int row, int place, uint4 v) const {
    if (place >= value_places) {
      const u32 four[] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) *scale(row, place, i) = four[i];
    } else if (has_any_bits) {
      reinterpret_cast<uint2*>(values + i64(row) * stride)[place] = {v.x | v.y << 16, v.z | v.w << 16};
    } else {
      reinterpret_cast<uint4*>(values + i64(row) * stride)[place] = v;
    }
  }

 private:
  // The last scale fills up its place.
  INLINE u32* scale(int row, int place, int index) const {
    return scales + min(4 * (place - value_places) + index, scale_count - 1) * scale_stride + row;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    all_gather_rows(GatheredRows rows, const __grid_constant__ Shares shares,
                    const __grid_constant__ PeerBuffers peers) {
  if (!SHARES_CARD) pdl_launch_dependents();
  pdl_wait();
  const int rank = peers.rank;
  const int places = rows.places();
  const int start = blockIdx.x * THREADS + threadIdx.x;
  const auto in_inbox = [](int i, int sender) { return (i / RUN * RANKS + sender) * RUN + i % RUN; };
  for (int i = start; i < shares.count * places; i += gridDim.x * THREADS) {
    const int row = shares.row(rank, i / places);
    const uint4 own = row >= 0 ? rows.load(row, i % places) : uint4{};
#pragma unroll
    for (int later = 1; later < RANKS; ++later) peers.send((rank + later) % RANKS, in_inbox(i, rank), own);
  }
  for (int i = start; i < shares.count * places; i += gridDim.x * THREADS) {
    uint4 parts[RANKS];
    peers.receive(parts, [&](int sender) { return sender == rank ? -1 : in_inbox(i, sender); });
#pragma unroll
    for (int sender = 0; sender < RANKS; ++sender) {
      const int row = shares.row(sender, i / places);
      if (sender != rank && row >= 0) rows.store(row, i % places, parts[sender]);
    }
  }
}
