// The kernel for any processor, and for float64 on all of them.
#include <algorithm>
#include <cstring>

#include "core/classify.h"
#include "cpu/rounding_kernel.h"

namespace probe::cpu {
namespace {

// Neighbouring values often share a bin; spreading them over tables keeps increments independent.
constexpr int kTables = 4;

template <class F>
void ScanAs(const Input& input, const Thresholds& thresholds, int64_t* record) {
  using Bits = typename F::Bits;
  const auto* bytes = static_cast<const char*>(input.data);
  int64_t counts[kTables][kInfs + 1] = {};
  int64_t nonzero_after_cast = 0, normal_after_cast = 0, too_large = 0;
  uint64_t below_min = ~uint64_t{0}, max = 0;
  double squares[kSquareSums] = {};
  for (int64_t i = 0; i < input.size; ++i) {
    Bits bits;
    std::memcpy(&bits, bytes + i * sizeof(Bits), sizeof(Bits));
    const uint64_t magnitude = bits & F::kMagnitudeMask;
    ++counts[i & (kTables - 1)][FieldOf<F>(static_cast<Bits>(magnitude))];
    const uint64_t finite = magnitude < F::kInfinity ? magnitude : 0;
    below_min = std::min(below_min, finite - 1);  // zero wraps round, and so never wins
    max = std::max(max, finite);
    nonzero_after_cast += finite >= thresholds.first_nonzero;
    normal_after_cast += finite >= thresholds.first_normal;
    too_large += finite >= thresholds.first_overflow;
    const Scaled scaled = ScaledForSquaring<F>(static_cast<Bits>(finite));
    squares[scaled.field - kSquares] += scaled.value * scaled.value;
  }

  int64_t found[kRecordWidth] = {};
  for (const auto& table : counts) {
    for (int field = 0; field <= kInfs; ++field) found[field] += table[field];
  }
  found[kSize] = input.size;
  found[kOverflow] = too_large;
  found[kUnderflow] = input.size - found[kZeros] - found[kNans] - found[kInfs] - nonzero_after_cast;
  found[kSubnormal] = nonzero_after_cast - normal_after_cast;
  found[kMinKey] = max ? MinKey(below_min + 1) : 0;
  found[kMaxKey] = static_cast<int64_t>(max);
  std::memcpy(found + kSquares, squares, sizeof(squares));
  Merge(record, found);
}

}  // namespace

void ScanPortable(const Input& input, const Thresholds& thresholds, int64_t* record) {
  switch (input.dtype) {
    case DType::kFloat16:
      return ScanAs<Float16>(input, thresholds, record);
    case DType::kBFloat16:
      return ScanAs<BFloat16>(input, thresholds, record);
    case DType::kFloat32:
      return ScanAs<Float32>(input, thresholds, record);
    case DType::kFloat64:
      return ScanAs<Float64>(input, thresholds, record);
  }
}

Rounded RoundPortable(const RoundingTask& task) { return rounding::RoundBlocks(task); }

}  // namespace probe::cpu
