// Classifying one value, for the CPU and CUDA kernels alike. Only integer arithmetic is used,
// because TensorFlow's threads treat subnormal floats as zero.
#pragma once

#include "core/record.h"

namespace probe {

template <DType Id, class BitsT, int ExponentBits, int MantissaBits>
struct Format {
  using Bits = BitsT;
  static constexpr DType kDType = Id;
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr Bits kMagnitudeMask = static_cast<Bits>(~Bits{0}) >> 1;
  static constexpr Bits kInfinity = ((Bits{1} << ExponentBits) - 1) << MantissaBits;
};

using Float16 = Format<DType::kFloat16, uint16_t, 5, 10>;
using BFloat16 = Format<DType::kBFloat16, uint16_t, 8, 7>;
using Float32 = Format<DType::kFloat32, uint32_t, 8, 23>;
using Float64 = Format<DType::kFloat64, uint64_t, 11, 52>;

PROBE_INLINE int HighestBit(uint32_t nonzero) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(nonzero);
#else
  return 31 - __builtin_clz(nonzero);
#endif
}

// The histogram bin of a finite non-zero magnitude.
template <class F>
PROBE_INLINE int BinOf(typename F::Bits magnitude) {
  const int field = static_cast<int>(magnitude >> F::kMantissaBits);
  const int bin = field - F::kBias - kMinExponent;
  if constexpr (F::kDType == DType::kFloat16) {
    // The only format whose subnormals lie above the lowest bin.
    return field ? bin : bin + 1 - F::kMantissaBits + HighestBit(magnitude);
  } else {
    return bin < 0 ? 0 : bin < kBins ? bin : kBins - 1;
  }
}

// The one field that counts this magnitude: a bin, kZeros, kNans or kInfs.
template <class F>
PROBE_INLINE int FieldOf(typename F::Bits magnitude) {
  if (magnitude == 0) return kZeros;
  if (magnitude >= F::kInfinity) return magnitude == F::kInfinity ? kInfs : kNans;
  return BinOf<F>(magnitude);
}

PROBE_INLINE double PowerOfTwo(int exponent) {
  return BitCast<double>(static_cast<uint64_t>(exponent + Float64::kBias) << 52);
}

struct Scaled {
  int field;  // that sums its square
  double value;
};

// A finite magnitude's value, scaled as its field of squares wants. No step here is subnormal.
template <class F>
PROBE_INLINE Scaled ScaledForSquaring(typename F::Bits magnitude) {
  const int biased = static_cast<int>(magnitude >> F::kMantissaBits);
  const int steps = biased ? biased - 1 : 0;
  const auto mantissa = static_cast<int64_t>(magnitude - (uint64_t(steps) << F::kMantissaBits));
  const int exponent = steps + 1 - F::kBias - F::kMantissaBits;
  const bool is_wide = F::kDType == DType::kFloat64;
  const bool is_tiny = is_wide && exponent < -kSquaresShift / 2;
  const bool is_huge = is_wide && exponent > kSquaresShift / 2;
  const int shift = (is_tiny - is_huge) * kSquaresShift;
  return {kSquares + is_tiny + 2 * is_huge, mantissa * PowerOfTwo(exponent + shift)};
}

}  // namespace probe
