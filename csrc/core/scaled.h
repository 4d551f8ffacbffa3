// Rounding to a format that takes its scale from the values: one for each block along the last
// axis, or one for the tensor. For the CPU and CUDA alike. probe/_core/formats.py has the formats.
//
// The plain scan counts all that does not depend on the target. This adds the rest of
// the record: kOverflow, kUnderflow, kSubnormal and kErrorSquares.
#pragma once

#include "core/peaks.h"

#ifdef __CUDA_ARCH__
#define PROBE_NO_UNROLL _Pragma("unroll 1")
#else
#define PROBE_NO_UNROLL
#endif

namespace probe {

enum class ScaleRule : int {
  kNone,
  kTensorLargest,  // the tensor's largest value goes to the format's
  kPowerAbove,     // for each block, the least power of two that clips nothing
  kPowerBelow,     // the power of two that puts the block's largest in the format's top binade
  kTwoLevels,      // a small float for each block, under a float32 for the tensor
};

struct SmallFloat {
  int mantissa_bits, min_exponent;
  double largest;
};

struct Scaling {
  ScaleRule rule;
  int block;  // 16 or 32 values. Where the tensor has one scale, blocks only divide the work.
  SmallFloat element, block_scale;

  PROBE_INLINE bool NeedsTensorLargest() const {
    return rule == ScaleRule::kTensorLargest || rule == ScaleRule::kTwoLevels;
  }
};
constexpr int kLargestBlock = 32;

// All that a scan is told of the format that it counts against.
struct Target : Limits {
  PROBE_INLINE Target(const Limits& limits = {}, const Scaling& scaling = {})
      : Limits(limits), scaling(scaling) {}
  PROBE_INLINE bool IsScaled() const { return scaling.rule != ScaleRule::kNone; }

  Scaling scaling;
};

template <class V>
PROBE_INLINE V Lesser(V a, V b) {
  return a < b ? a : b;
}
template <class V>
PROBE_INLINE V Greater(V a, V b) {
  return a > b ? a : b;
}

// A tensor's blocks, in the order of memory. The last of each row may be short.
class Blocks {
 public:
  struct Span {
    int64_t first;
    int size;
  };

  PROBE_INLINE Blocks(const Input& input, const Scaling& scaling)
      : size_(input.size), block_(scaling.block), row_(input.row) {
    if (row_ % block_ == 0 || scaling.rule == ScaleRule::kTensorLargest) row_ = 0;
    in_row_ = (row_ + block_ - 1) / block_;
  }

  // How many begin before this value.
  PROBE_INLINE int64_t Before(int64_t value) const {
    if (!row_) return (value + block_ - 1) / block_;
    return value / row_ * in_row_ + (value % row_ + block_ - 1) / block_;
  }
  PROBE_INLINE int64_t count() const { return Before(size_); }

  PROBE_INLINE int64_t RowEnd(int64_t index) const {
    const int64_t end = row_ ? (index / in_row_ + 1) * row_ : size_;
    return end < size_ ? end : size_;
  }
  PROBE_INLINE int64_t RowLength() const { return row_ ? row_ : size_; }

  PROBE_INLINE Span At(int64_t index) const {
    const int64_t row = row_ ? index / in_row_ : 0, within = (index - row * in_row_) * block_;
    const int64_t first = row * row_ + within, left = Lesser(RowLength() - within, size_ - first);
    return {first, left < block_ ? static_cast<int>(left) : block_};
  }

 private:
  int64_t size_;
  int block_;
  int64_t row_, in_row_;  // 0 if no block but the tensor's last is short
};

// What one value or one vector of them is made of. The CPU's vectors add their own.
template <class V>
struct Lanes;
template <>
struct Lanes<float> {
  using Ints = int;
};
template <>
struct Lanes<double> {
  using Ints = int64_t;
};

// float does as the libraries that train in these formats do. The rest needs double's range.
PROBE_INLINE bool FitsFloat(DType dtype, const Scaling& scaling, double tensor_largest) {
  return dtype != DType::kFloat64 && scaling.element.largest < 0x1p20 &&
         (tensor_largest >= 0x1p-100 || !scaling.NeedsTensorLargest());
}

// The arithmetic for one tensor, in T. V is T or a vector of them, and holds finite magnitudes.
// Subnormals must not be flushed.
template <class T>
class Rounder {
  using Int = typename Lanes<T>::Ints;
  static constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
  static constexpr int kBias = sizeof(T) == 4 ? 127 : 1023;
  static constexpr Int kMantissa = (Int{1} << kMantissaBits) - 1;
  static constexpr int kFarthestPower = 127;  // of E8M0, which holds a block's power of two

  // The values of a SmallFloat.
  struct Grid {
    PROBE_INLINE explicit Grid(const SmallFloat& format)
        : largest(format.largest),
          min_normal(PowerOfTwo(format.min_exponent)),
          shift(PowerOfTwo(kMantissaBits - format.mantissa_bits)) {}

    // Adding a number whose last bit is the grid's step rounds to it, with ties to even.
    template <class V>
    PROBE_INLINE V Nearest(V within_range) const {
      const V binade = BitCast<V>(BitCast<typename Lanes<V>::Ints>(within_range) & ~kMantissa);
      const V large = Greater(binade, min_normal - V{}) * shift;
      return (within_range + large) - large;
    }

    T largest, min_normal, shift;
  };

 public:
  // `tensor_largest` matters only if the scaling needs it, and is then above zero.
  PROBE_INLINE Rounder(const Scaling& scaling, double tensor_largest)
      : rule_(scaling.rule), element_(scaling.element), block_scale_(scaling.block_scale) {
    if (rule_ == ScaleRule::kTwoLevels) {
      tensor_scale_ = static_cast<T>(tensor_largest) / (block_scale_.largest * element_.largest);
      tensor_factor_ = 1 / tensor_scale_;
      // A value that the scales put exactly on the largest may come out a few last bits above it.
      clips_above_ = BitCast<T>(BitCast<Int>(clips_above_) + 8);
    } else if (rule_ == ScaleRule::kTensorLargest) {
      const SmallFloat& format = scaling.element;
      const double half_step = PowerOfTwo(format.min_exponent - format.mantissa_bits - 1);
      const double normal = PowerOfTwo(format.min_exponent) - half_step;
      tensor_factor_ = static_cast<T>(format.largest / tensor_largest);
      if (tensor_factor_ * static_cast<T>(tensor_largest) < element_.largest) {
        tensor_factor_ = Next(tensor_factor_);
      }
      const double vanishes = tensor_largest * half_step / format.largest;
      const double is_normal = tensor_largest * normal / format.largest;
      first_nonzero_ = static_cast<T>(vanishes), first_normal_ = static_cast<T>(is_normal);
      if (first_nonzero_ <= vanishes) first_nonzero_ = Next(first_nonzero_);
      if (first_normal_ < is_normal) first_normal_ = Next(first_normal_);
      first_normal_ = Greater(first_normal_, first_nonzero_);
    }
  }

  // What a block's values are multiplied by before they are rounded.
  template <class V>
  PROBE_INLINE V Factor(V block_largest) const {
    using Ints = typename Lanes<V>::Ints;
    if (rule_ == ScaleRule::kTensorLargest) return tensor_factor_ - V{};
    if (rule_ == ScaleRule::kTwoLevels) {
      const V wanted =
          Greater(block_largest / element_.largest / tensor_scale_, block_scale_.min_normal - V{});
      return tensor_factor_ / block_scale_.Nearest(Lesser(wanted, block_scale_.largest - V{}));
    }
    const Int top = BitCast<Int>(element_.largest);
    const Int offset = rule_ == ScaleRule::kPowerAbove ? top - kMantissa : top & ~kMantissa;
    const Ints power = (BitCast<Ints>(block_largest) - offset) >> kMantissaBits;
    const Ints held = Lesser(Greater(power, Ints{} - kFarthestPower), Ints{} + kFarthestPower);
    return BitCast<V>((kBias - held) << kMantissaBits);
  }

  template <class V>
  struct Counts {
    typename Lanes<V>::Ints clipped = {}, nonzero = {}, normal = {};  // once they are rounded
  };

  // Counts the values, and gives their errors multiplied by `factor`.
  template <bool kHasOneScale, class V>
  PROBE_INLINE V Round(V values, V factor, Counts<V>& counts) const {
    const V scaled = values * factor, within_range = Lesser(scaled, element_.largest - V{});
    const V rounded = element_.Nearest(within_range);
    if constexpr (kHasOneScale) {
      // That scale is not exact in T, so the counts are taken before it is applied.
      counts.nonzero = values >= first_nonzero_ ? counts.nonzero + 1 : counts.nonzero;
      counts.normal = values >= first_normal_ ? counts.normal + 1 : counts.normal;
      return within_range - rounded;
    } else {
      counts.clipped = scaled > clips_above_ ? counts.clipped + 1 : counts.clipped;
      counts.nonzero = rounded > 0 ? counts.nonzero + 1 : counts.nonzero;
      counts.normal = rounded >= element_.min_normal ? counts.normal + 1 : counts.normal;
      return scaled - rounded;
    }
  }

  PROBE_INLINE bool HasOneScale() const { return rule_ == ScaleRule::kTensorLargest; }

 private:
  PROBE_INLINE static T Next(T value) { return BitCast<T>(BitCast<Int>(value) + 1); }

  ScaleRule rule_;
  Grid element_, block_scale_;
  T clips_above_ = element_.largest;
  T tensor_scale_ = 1, tensor_factor_ = 1, first_nonzero_ = 0, first_normal_ = 0;
};

// What rounding did to some of a tensor's values.
struct Rounded {
  int64_t clipped = 0, nonzero = 0, normal = 0;
  double error_squares = 0;

  // One block, whose errors were multiplied by `factor` before they were squared.
  template <class Counts, class T>
  PROBE_INLINE void Add(const Counts& counts, T squares, T factor) {
    const double unit = 1 / factor;
    clipped += counts.clipped, nonzero += counts.nonzero, normal += counts.normal;
    error_squares += squares * unit * unit;
  }
};

// A value's magnitude, from memory of any alignment. Inf and NaN read as zero.
template <class F>
PROBE_INLINE typename F::Bits FiniteMagnitudeAt(const void* data, int64_t index) {
  using Bits = typename F::Bits;
  const auto* bytes = static_cast<const unsigned char*>(data) + index * sizeof(Bits);
  Bits bits = 0;
  if (reinterpret_cast<uint64_t>(data) % sizeof(Bits) == 0) {
    bits = *reinterpret_cast<const Bits*>(bytes);
  } else {
    for (unsigned i = 0; i < sizeof(Bits); ++i) bits |= Bits{bytes[i]} << (8 * i);
  }
  bits &= F::kMagnitudeMask;
  return bits < F::kInfinity ? bits : 0;
}

template <class F>
PROBE_INLINE double MagnitudeValue(uint64_t magnitude) {
  return BitCast<double>(Widened<F>(magnitude));
}

// One block, a value at a time. `at` gives each magnitude as a T.
template <class T, class At>
PROBE_INLINE void RoundBlock(const Rounder<T>& rounder, int size, At at, Rounded& total) {
  T largest = 0, squares = 0;
  PROBE_NO_UNROLL
  for (int i = 0; i < size; ++i) largest = Greater(largest, at(i));
  const T factor = rounder.Factor(largest);
  typename Rounder<T>::template Counts<T> counts;
  PROBE_NO_UNROLL
  for (int i = 0; i < size; ++i) {
    const T value = at(i);
    const T error = rounder.HasOneScale() ? rounder.template Round<true>(value, factor, counts)
                                          : rounder.template Round<false>(value, factor, counts);
    squares += error * error;
  }
  total.Add(counts, squares, factor);
}

// Calls `action` with a value of the dtype's Format.
template <class Action>
PROBE_INLINE void WithFormat(DType dtype, Action action) {
  switch (dtype) {
    case DType::kFloat16:
      return action(Float16{});
    case DType::kBFloat16:
      return action(BFloat16{});
    case DType::kFloat32:
      return action(Float32{});
    case DType::kFloat64:
      return action(Float64{});
  }
}

PROBE_INLINE double MagnitudeValue(DType dtype, uint64_t magnitude) {
  double value = 0;
  WithFormat(dtype, [&](auto format) { value = MagnitudeValue<decltype(format)>(magnitude); });
  return value;
}

}  // namespace probe
