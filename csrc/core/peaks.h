// What a loss scaler asks of a scan: the largest magnitude, which is infinite if any value is inf
// or NaN. It is the largest of kPeakSlots doubles. Each GPU block has a slot of its own, so that a
// launch needs no memset before it and no state that outlives it.
#pragma once

#include "core/step_row.h"

namespace probe {

constexpr int kPeakSlots = 512;  // probe/_tf/routes/xla.py mirrors it

// For a scan whose counts nobody reads.
constexpr Limits kNoLimits = {{{1, 1, Float16::kInfinity},
                               {1, 1, BFloat16::kInfinity},
                               {1, 1, Float32::kInfinity},
                               {1, 1, Float64::kInfinity}}};

// A magnitude of any format, as one of float64.
template <class F>
PROBE_INLINE uint64_t Widened(uint64_t magnitude) {
  if constexpr (F::kDType == DType::kFloat64) {
    return magnitude;
  } else {
    return BitCast<uint64_t>(ScaledForSquaring<F>(magnitude).value);
  }
}

}  // namespace probe
