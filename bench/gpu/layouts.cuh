// Rivals to the shipped LaneCounters. They need less clearing, and risk conflicts within a warp.
#pragma once

#include "cuda/counters.cuh"

namespace probe::cuda {

// Plain shared atomics: one counter for each row.
struct BlockCounters {
  static constexpr int kCopies = 1;
  uint32_t counts[kRows][kCopies];

  __device__ __forceinline__ uint32_t* Own(uint32_t row) { return &counts[row][0]; }
};

// A counter for each row and warp. The odd width spreads neighbouring rows over the banks.
struct WarpCounters {
  static constexpr int kCopies = kThreads / kWarpSize + 1;
  uint32_t counts[kRows][kCopies];

  __device__ __forceinline__ uint32_t* Own(uint32_t row) {
    return &counts[row][threadIdx.x / kWarpSize];
  }
};

}  // namespace probe::cuda
