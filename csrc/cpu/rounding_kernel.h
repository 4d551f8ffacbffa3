// core/scaled.h's rounding, a vector at a time. Each instruction set's file compiles its own copy.
//
// As many blocks are taken at once as a vector has lanes. They are widened into the L1 cache, and
// their largest values are folded into one vector, so that their scales cost one calculation.
#pragma once

#include <cstring>
#include <utility>

#include "cpu/kernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace probe::cpu::rounding {
namespace {

#if defined(__AVX512F__)
#define PROBE_WIDEST(name) _mm512_##name
using HalfVector = __m256i;
constexpr int kLanes = 16;
#elif defined(__AVX2__)
#define PROBE_WIDEST(name) _mm256_##name
using HalfVector = __m128i;
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));

}  // namespace
}  // namespace probe::cpu::rounding

namespace probe {

template <>
struct Lanes<cpu::rounding::Floats> {
  using Ints = cpu::rounding::Ints;
};

// By itself, GCC would compare and then blend.
#ifdef __AVX2__
template <>
PROBE_INLINE cpu::rounding::Floats Lesser(cpu::rounding::Floats a, cpu::rounding::Floats b) {
  return PROBE_WIDEST(min_ps)(a, b);
}
template <>
PROBE_INLINE cpu::rounding::Floats Greater(cpu::rounding::Floats a, cpu::rounding::Floats b) {
  return PROBE_WIDEST(max_ps)(a, b);
}
#endif

}  // namespace probe

namespace probe::cpu::rounding {
namespace {

constexpr int kPrefetchBytes = 4096;
// Lanes are emptied this often, so that counts cannot wrap and float32's sums stay accurate.
constexpr int kGroupsPerFlush = 64;

template <class V>
PROBE_INLINE V Unaligned(const char* at) {
  V loaded;
  std::memcpy(&loaded, at, sizeof(V));
  return loaded;
}

constexpr std::make_integer_sequence<int, kLanes> kEachLane;

template <int... kLane>
PROBE_INLINE Ints LaneNumbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

PROBE_INLINE Ints WidenedShorts(const char* at) {
#ifdef __AVX2__
  return Ints(PROBE_WIDEST(cvtepu16_epi32)(Unaligned<HalfVector>(at)));
#else
  return __builtin_convertvector(Unaligned<Shorts>(at), Ints);
#endif
}

// As float32, with any sign.
template <class F>
PROBE_INLINE Ints WideBits(const char* at) {
  if constexpr (F::kDType == DType::kFloat32) {
    return Unaligned<Ints>(at);
  } else if constexpr (F::kDType == DType::kBFloat16) {
    return WidenedShorts(at) << 16;
  } else {
#ifdef __AVX2__
    return Ints(PROBE_WIDEST(cvtph_ps)(Unaligned<HalfVector>(at)));
#else
    const Ints magnitudes = WidenedShorts(at) & F::kMagnitudeMask;
    return magnitudes < F::kInfinity ? Ints(Floats(magnitudes << 13) * 0x1p112f) : Ints{};
#endif
  }
}

template <class F, bool kIsFinite>
PROBE_INLINE Floats FiniteMagnitudes(const char* at) {
  const Ints magnitudes = WideBits<F>(at) & int{Float32::kMagnitudeMask};
  return Floats(kIsFinite ? magnitudes : magnitudes < int{Float32::kInfinity} ? magnitudes : 0);
}

// The greater of each pair of neighbours: `a`'s, and then `b`'s.
template <int... kLane>
PROBE_INLINE Floats Folded(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return Greater<Floats>(__builtin_shufflevector(a, b, 2 * kLane...),
                         __builtin_shufflevector(a, b, 2 * kLane + 1 ...));
#else
  return Greater(__builtin_shuffle(a, b, Ints{2 * kLane...}),
                 __builtin_shuffle(a, b, Ints{2 * kLane + 1 ...}));
#endif
}

// Lane i is the largest of vector i, for kCount == kLanes.
template <int kCount>
PROBE_INLINE Floats LargestOfEach(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    return Folded(LargestOfEach<kCount / 2>(vectors),
                  LargestOfEach<kCount / 2>(vectors + kCount / 2), kEachLane);
  }
}

template <class F, int kBlock, bool kIsFinite>
class BlockReader {
  static constexpr int kWidth = sizeof(typename F::Bits), kVectors = kBlock / kLanes;

 public:
  using Group = Floats[kLanes][kVectors];

  BlockReader(const Input& input, const Blocks& blocks, int64_t first, int64_t last)
      : data_(static_cast<const char*>(input.data)),
        size_(input.size),
        row_(blocks.RowLength()),
        at_(blocks.At(first).first),
        row_end_(blocks.RowEnd(first)),
        left_(last - first) {}

  PROBE_INLINE bool done() const { return left_ <= 0; }

  // The next kLanes blocks, padded with zeros.
  PROBE_INLINE void Read(Group& group) {
    if (left_ >= kLanes && row_end_ - at_ > kLanes * kBlock) {
      const char* from = data_ + at_ * kWidth;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) Widen(from + i * kBlock * kWidth, group[i]);
      at_ += kLanes * kBlock, left_ -= kLanes;
    } else {
      for (auto& block : group) ReadAny(block);
    }
  }

 private:
  PROBE_INLINE static void Widen(const char* from, Floats* block) {
    for (int i = 0; i < kBlock * kWidth; i += 64) __builtin_prefetch(from + kPrefetchBytes + i);
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      block[i] = FiniteMagnitudes<F, kIsFinite>(from + i * kLanes * kWidth);
    }
  }

  PROBE_INLINE void ReadAny(Floats* block) {
    const int size = left_-- <= 0 ? 0 : Lesser<int64_t>(row_end_ - at_, kBlock);
    if (size_ - at_ >= kBlock) {
      Widen(data_ + at_ * kWidth, block);
    } else {
      char padded[kBlock * kWidth] = {};
      std::memcpy(padded, data_ + at_ * kWidth, size * kWidth);
      Widen(padded, block);
    }
    for (int i = 0; size < kBlock && i < kVectors; ++i) {
      block[i] = LaneNumbers(kEachLane) < size - i * kLanes ? block[i] : 0;
    }
    if ((at_ += size) == row_end_) row_end_ = Lesser(row_end_ + row_, size_);
  }

  const char* const data_;
  const int64_t size_, row_;
  int64_t at_, row_end_, left_;
};

template <class F, int kBlock, bool kHasOneScale, bool kIsFinite>
Rounded RoundVectors(const RoundingTask& task) {
  using Reader = BlockReader<F, kBlock, kIsFinite>;
  const Rounder<float> rounder(task.scaling, task.largest);
  // Errors are squared as shares of the largest value, since their own squares may not fit.
  const float share = 1 / Greater(Lesser(task.largest, 0x1p126), 0x1p-126);
  Reader reader(task.input, Blocks(task.input, task.scaling), task.first, task.last);
  // The factors go through memory, from which a lane is broadcast for free.
  struct Prepared {
    typename Reader::Group group;
    float factors[kLanes], weights[kLanes];
  } both[2], *next = both, *current = both + 1;

  Rounded total;
  for (bool has_current = false; has_current || !reader.done();) {
    Rounder<float>::Counts<Floats> counts;
    Floats squares[2] = {};
    for (int turn = 0; turn < kGroupsPerFlush && (has_current || !reader.done()); ++turn) {
      // A group ahead, so that its divisions go on while this one is rounded.
      std::swap(current, next);
      const bool has_next = !reader.done();
      if (has_next) {
        reader.Read(next->group);
        Floats largest[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          largest[i] = next->group[i][0];
          for (int j = 1; j < kBlock / kLanes; ++j)
            largest[i] = Greater(largest[i], next->group[i][j]);
        }
        const Floats factors =
            rounder.Factor(kHasOneScale ? Floats{} : LargestOfEach<kLanes>(largest));
        const Floats weights = share / factors;
        std::memcpy(next->factors, &factors, sizeof(factors));
        std::memcpy(next->weights, &weights, sizeof(weights));
      }
      if (!std::exchange(has_current, has_next)) continue;
#pragma GCC unroll 4
      for (int i = 0; i < kLanes; ++i) {
        const Floats factor = current->factors[i] - Floats{};
#pragma GCC unroll 8
        for (const Floats values : current->group[i]) {
          const Floats error =
              rounder.Round<kHasOneScale>(values, factor, counts) * current->weights[i];
          std::swap(squares[0] += error * error, squares[1]);
        }
      }
    }
    for (int i = 0; i < kLanes; ++i) {
      total.clipped += counts.clipped[i];
      total.nonzero += counts.nonzero[i];
      total.normal += counts.normal[i];
      total.error_squares += double{squares[0][i]} + squares[1][i];
    }
  }
  total.error_squares /= double{share} * share;
  return total;
}

template <class F>
Rounded RoundInDouble(const RoundingTask& task) {
  const Rounder<double> rounder(task.scaling, task.largest);
  const Blocks blocks(task.input, task.scaling);
  Rounded total;
  for (int64_t index = task.first; index < task.last; ++index) {
    const Blocks::Span span = blocks.At(index);
    double values[kLargestBlock];
    for (int i = 0; i < span.size; ++i) {
      values[i] = MagnitudeValue<F>(FiniteMagnitudeAt<F>(task.input.data, span.first + i));
    }
    RoundBlock(rounder, span.size, [&](int i) { return values[i]; }, total);
  }
  return total;
}

template <class F, bool kIsFinite>
Rounded RoundInFloat(const RoundingTask& task) {
  if (task.scaling.rule == ScaleRule::kTensorLargest) {
    return RoundVectors<F, kLargestBlock, true, kIsFinite>(task);
  }
  return task.scaling.block == 16 ? RoundVectors<F, 16, false, kIsFinite>(task)
                                  : RoundVectors<F, kLargestBlock, false, kIsFinite>(task);
}

Rounded RoundBlocks(const RoundingTask& task) {
  Rounded total;
  WithFormat(task.input.dtype, [&](auto format) {
    using F = decltype(format);
    if constexpr (F::kDType != DType::kFloat64) {
      if (FitsFloat(F::kDType, task.scaling, task.largest)) {
        total = task.is_finite ? RoundInFloat<F, true>(task) : RoundInFloat<F, false>(task);
        return;
      }
    }
    total = RoundInDouble<F>(task);
  });
  return total;
}

}  // namespace
}  // namespace probe::cpu::rounding
