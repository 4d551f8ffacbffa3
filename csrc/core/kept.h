// How an update is measured. Before the optimizer runs, its float32 variables are copied into one
// buffer. Afterwards each copy is replaced by the variable's change, which is then scanned.
#pragma once

#include "core/record.h"

namespace probe {

// Each copy starts a block of its own, so that a GPU finds it from its tile's number.
constexpr int kKeptBlockValues = 8192;

PROBE_INLINE int64_t KeptValues(int64_t size) {
  return (size + kKeptBlockValues - 1) / kKeptBlockValues * kKeptBlockValues;
}

enum class Keeping { kCopy, kChange };

}  // namespace probe
