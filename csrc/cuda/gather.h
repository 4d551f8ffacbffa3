// The gather kernel's argument. Shared by the host and the device.
#pragma once

#include "core/record.h"

namespace probe::cuda {

constexpr int kGatherThreads = 256;
constexpr int kMaxAxes = 64;

struct Axis {
  int64_t length;
  int64_t stride;  // in bytes
};

// Copies values `first` to `first + count` of a strided array into contiguous memory.
struct Gather {
  const char* source;
  char* destination;
  int64_t first;
  int64_t count;
  int value_bytes;
  int axis_count;
  Axis axes[kMaxAxes];  // the fastest first
};

}  // namespace probe::cuda
