// The row that ends a step in a ring. probe/_recording/ring.py mirrors it.
#pragma once

#include "core/classify.h"

namespace probe {

// The loss and its scale are the bits of doubles. The rest of the row is zero.
enum StepField : int { kStep, kLoss, kLossScale, kStepFields };

// Each run that shares a ring counts its steps in a slot. Later runs take over the oldest slots.
constexpr int kRunSlots = 4096;
constexpr int kNoRun = -1;

template <class F>
PROBE_INLINE double NarrowValue(typename F::Bits bits) {
  const typename F::Bits magnitude = bits & F::kMagnitudeMask;
  const double value = magnitude < F::kInfinity
                           ? ScaledForSquaring<F>(magnitude).value
                           : BitCast<double>(Float64::kInfinity + (magnitude > F::kInfinity));
  return magnitude == bits ? value : -value;
}

PROBE_INLINE double ValueAt(const Input& input, int64_t index) {
  switch (input.dtype) {
    case DType::kFloat16:
      return NarrowValue<Float16>(static_cast<const uint16_t*>(input.data)[index]);
    case DType::kBFloat16:
      return NarrowValue<BFloat16>(static_cast<const uint16_t*>(input.data)[index]);
    case DType::kFloat32:
      return static_cast<const float*>(input.data)[index];
    default:
      return static_cast<const double*>(input.data)[index];
  }
}

}  // namespace probe
