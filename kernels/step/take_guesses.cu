// Gives each slot its drafts from the host's guess at its tokens. The host did not know how far the step before would
// get, so the guess starts early. A thread takes a sequence.
#include "common/pdl.cuh"
#include "step/slot.cuh"

constexpr int GUESS_TOKENS = 1 + 2 * MAX_DRAFTS;

struct Guess {
  int slot;   // -1 for none
  int start;  // the position of tokens[0]
  int tokens[GUESS_TOKENS];
};

extern "C" __global__ void take_guesses(const Guess* guesses, int count, Slot* slots) {
  pdl_launch_dependents();
  pdl_wait();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count || guesses[index].slot < 0) return;
  const Guess& guess = guesses[index];
  Slot& slot = slots[guess.slot];
  const u32 first = slot.position + 1 - guess.start;
  for (u32 depth = 0; depth < MAX_DRAFTS; ++depth) {
    slot.tokens[1 + depth] = first + depth < GUESS_TOKENS ? guess.tokens[first + depth] : 0;
  }
}
