// A block's counters in shared memory.
#pragma once

#include "cuda/batch.h"

namespace probe::cuda {

// The first rows count values by their exponent field as float32, which takes no clamp or branch
// to find. They become bins only when the block flushes.
enum Row : int {
  kTinyRow = 0,  // non-zero, and below float32's normal range
  kInfRow = 255,
  kNanRow,
  kOverflowRow,
  kSurvivorRow,  // finite values that do not round to zero
  kSubnormalRow,
  kRows
};

// A counter for each row and lane. Each lane keeps to its own bank, so a warp's atomics never
// conflict, however the values pile up. bench/gpu races this layout against others.
struct LaneCounters {
  static constexpr int kCopies = kWarpSize;
  uint32_t counts[kRows][kCopies];

  __device__ __forceinline__ uint32_t* Own(uint32_t row) {
    // In bytes and with `|`, the row's mask and the lane's offset fuse into one instruction.
    const uint32_t offset = row * uint32_t{sizeof(counts[0])} | threadIdx.x % kWarpSize * 4;
    return reinterpret_cast<uint32_t*>(reinterpret_cast<char*>(counts) + offset);
  }
};

}  // namespace probe::cuda
