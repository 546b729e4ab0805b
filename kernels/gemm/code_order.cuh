// The order in which `deepgemm` wants the 64 activations of a four-bit k-block. Each lane of a quad widens 16
// consecutive codes, and WGMMA has fixed places along k for a lane's pairs, so the activations move to meet them.
#pragma once
#include "common/types.cuh"

// The column whose activation belongs at `place`.
constexpr int column_at(int place) {
  const int pair = place % 64 / 8;
  return place / 64 * 64 + 16 * (place % 8 / 2) + 8 * (pair / 4) + 4 * (place % 2) + pair % 4;
}
