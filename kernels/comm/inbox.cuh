// How ranks hand each other data over peer memory, Lamport-style: a sender stores into the receiver's inbox, and the
// receiver polls its own memory.
//
// A word that holds EMPTY has not arrived, so there is no flag, no fence and no counter for a CUDA graph to keep. The
// receiver empties what it takes. Consecutive kernels use different inboxes, and each hears from every rank, so an
// inbox is never written while a slower rank still reads it.
//
// Emptying doubles what is written. So bulk can go by plain stores instead, and then only a *notice* travels this way.
#pragma once
#include "common/types.cuh"

constexpr int MAX_RANKS = 8;
constexpr u32 EMPTY = 0xffffffff;  // a NaN, as f32 and as two bf16
constexpr u32 OTHER_NAN = 0x7fff7fff;

struct PeerBuffers {
  uint4* inboxes[MAX_RANKS];
  u32* gave_up;  // set by the first wait that runs out, after which this rank never waits again
  u32* report;   // set with `gave_up`, in memory that the host reads
  i64 patience;  // in clocks
  i64 rank;

  // Stores into rank `to`'s inbox. Places count 16 bytes.
  INLINE void send(int to, int place, uint4 v) const {
    const auto sendable = [](u32 word) { return word == EMPTY ? OTHER_NAN : word; };
    store(inboxes[to] + place, {sendable(v.x), sendable(v.y), sendable(v.z), sendable(v.w)});
  }

  // Where rank `to` has what this rank has at `own`, in its inbox.
  template <class T>
  INLINE T* at_rank(int to, T* own) const {
    return reinterpret_cast<T*>(u64(own) + (u64(inboxes[to]) - u64(inboxes[rank])));
  }

  // Call it after a barrier of the threads that stored the bulk, and before sending its notice.
  static INLINE void release_bulk() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

  // Fills `values[i]` from `place(i)`, or with zeros if that is negative. What never comes reads as NaN.
  template <bool ARE_NOTICES = false, int COUNT, class Place>
  INLINE void receive(uint4 (&values)[COUNT], Place place) const {
    uint4* const inbox = inboxes[rank];
    for (const i64 start = clock64();;) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) values[i] = poll<ARE_NOTICES>(inbox + place(i), place(i) >= 0);
      bool missing = false;
#pragma unroll
      for (uint4 v : values) missing |= v.x == EMPTY | v.y == EMPTY | v.z == EMPTY | v.w == EMPTY;
      if (!missing || is_hopeless(clock64() - start)) break;
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (place(i) >= 0) store(inbox + place(i), {EMPTY, EMPTY, EMPTY, EMPTY});
    }
  }

 private:
  // Whether to stop waiting. It does not trap, so that the host can say what happened, and at start-up turn to NCCL.
  INLINE bool is_hopeless(i64 waited) const {
    constexpr i64 ORDINARY_WAIT = 1 << 16;
    if (waited < ORDINARY_WAIT) return false;
    if (*(volatile u32*)gave_up) return true;
    if (waited < patience) return false;
    *(volatile u32*)gave_up = 1;
    *(volatile u32*)report = 1;
    return true;
  }

  static INLINE void store(uint4* to, uint4 v) {
    asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
  }

  template <bool ACQUIRES>
  static INLINE uint4 poll(const uint4* from, bool real) {
    uint4 v = {0, 0, 0, 0};
    if constexpr (ACQUIRES) {
      if (!real) return v;
      asm volatile("ld.acquire.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                   : "l"(from)
                   : "memory");
      return v;
    }
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];\n}"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
                 : "l"(from), "r"(int(real)));
    return v;
  }
};
