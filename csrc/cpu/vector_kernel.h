// The vector kernel, written once over an instruction set `V` (avx2.cc, avx512.cc).
//
// Memory is read once, a block at a time. The first pass over a block finds its range and packs
// each value's exponent into a byte, its "code". It also sums the squares. Further passes run from
// the L1 cache, and only where that range calls for them: one over the codes for each sixteen
// exponents in it, one over the values for each threshold that falls inside a bin, and one to sum
// the squares again if float32 could not hold them.
//
// This header is compiled once for each instruction set, so it instantiates nothing from the
// standard library: the linker could hand the widest copy to a processor that lacks it.
#pragma once

#include <string.h>
#include <xmmintrin.h>

#include "core/classify.h"
#include "cpu/kernels.h"

namespace probe::cpu {
namespace {

// Sums vectors bit by bit with carry-save adders: level k holds the bits that are worth 2^k.
template <class V>
struct BitSums {
  using Vec = typename V::Vec;
  static constexpr int kLevels = 4;
  Vec level[kLevels] = {};

  // Takes in `first` and `second`, each worth 2^k, and returns the carry, worth twice that.
  PROBE_INLINE Vec Add(int k, Vec first, Vec second) {
    return V::CarrySave(level[k], first, second);
  }
};

// Asks for the coming blocks a little at a time, from every pass. Asked for only by the first pass,
// memory would stall that pass and lie idle during the others.
class Prefetcher {
 public:
  // Keeps between one and two blocks ahead of `block`, and draws in near the end of the input, so
  // as not to spend bandwidth on what lies past it.
  PROBE_INLINE void Follow(const char* block, int block_bytes, int64_t bytes_left) {
    const int64_t room = bytes_left > block_bytes ? bytes_left - block_bytes : 0;
    const auto ahead = [&](int64_t bytes) {
      return reinterpret_cast<uintptr_t>(block) + (bytes < room ? bytes : room);
    };
    const uintptr_t nearest = ahead(block_bytes), farthest = ahead(2 * block_bytes);
    next_ = next_ < nearest ? nearest : next_ > farthest ? farthest : next_;
  }

  template <int Bytes>
  PROBE_INLINE void Advance() {
    for (int at = 0; at < Bytes; at += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + at), 0, kIntoL2);
    }
    next_ += Bytes;
  }

 private:
  static constexpr int kIntoL2 = 2;
  uintptr_t next_ = 0;  // not a pointer: it may run past the input, which is harmless to prefetch
};

// Sums squares in float32. A block gives each lane too few for its rounding to matter.
template <class V, class F>
class SquareSums {
  using Vec = typename V::Vec;
  using Floats = typename V::Floats;

 public:
  // `index` is the vector's place in its group.
  PROBE_INLINE void Add(int index, Vec magnitudes, float scale = 1) {
    if constexpr (F::kDType == DType::kFloat32) {
      Add(sums_[index], Floats(magnitudes) * scale);
    } else if constexpr (F::kDType == DType::kFloat16) {
      Add(sums_[2 * index], V::template WidenFloat16<0>(magnitudes));
      Add(sums_[2 * index + 1], V::template WidenFloat16<1>(magnitudes));
    } else {
      using Pairs = typename V::template Lanes<uint32_t>;
      Add(sums_[2 * index], Floats(Pairs::template ShiftLeft<16>(magnitudes)) * scale);
      Add(sums_[2 * index + 1], Floats(magnitudes & Pairs::Splat(0xffff0000)) * scale);
    }
  }

  PROBE_INLINE double Total() const {
    const Floats lanes = (sums_[0] + sums_[1]) + (sums_[2] + sums_[3]);
    const auto add = [](Vec a, Vec b) { return Vec(Floats(a) + Floats(b)); };
    const Floats pair = Floats(V::FoldTo64(Vec(lanes), add));
    return pair[0] + pair[1];
  }

 private:
  static PROBE_INLINE void Add(Floats& sum, Floats x) { sum = V::MultiplyAdd(x, x, sum); }
  Floats sums_[4] = {};
};

// Reads subnormals as they are, unlike TensorFlow's threads, and flushes results, which is quicker.
class FloatMode {
 public:
  PROBE_INLINE FloatMode() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  PROBE_INLINE ~FloatMode() { _mm_setcsr(callers_); }

 private:
  const unsigned callers_ = _mm_getcsr();
};

template <class V, class F>
class BlockScanner {
  using Vec = typename V::Vec;
  using Bits = typename F::Bits;
  using Lanes = typename V::template Lanes<Bits>;
  using Sums = BitSums<V>;

  static constexpr bool kIsFloat16 = F::kDType == DType::kFloat16;
  static constexpr int kWidth = sizeof(Vec);
  // A group of values fills one vector with codes; a round of groups gives one carry of BitSums.
  static constexpr int kGroupBytes = kWidth * sizeof(Bits);
  static constexpr int kRoundGroups = 1 << Sums::kLevels;
  static constexpr int kBlock = sizeof(Bits) == 2 ? V::kHalfBlock : 4096;
  static_assert(kBlock % (kRoundGroups * kWidth) == 0);
  // What each pass prefetches for each group, roughly in proportion to the time that it takes.
  static constexpr int kPackPrefetch = kGroupBytes * (sizeof(Bits) == 4 ? 4 : 6) / 8;
  static constexpr int kComparePrefetch = kGroupBytes / 4;
  static constexpr int kOctetPrefetch = kGroupBytes / 8;
  // code = exponent + kCodeOffset. Zero has code 0, which lies outside every range that is counted.
  static constexpr int kCodeOffset = kIsFloat16 ? F::kBias + F::kMantissaBits : F::kBias;

 public:
  BlockScanner(const Thresholds& thresholds, int64_t* record)
      : thresholds_(thresholds), record_(record) {}

  // Not inlined, so that its arithmetic stays within the FloatMode.
  __attribute__((noinline)) void Scan(const char* data, int64_t size) {
    record_[kSize] += size;
    for (; size > 0; size -= kBlock, data += kBlock * sizeof(Bits)) {
      ahead_.Follow(data, kBlock * sizeof(Bits), size * sizeof(Bits));
      Open(data, size < kBlock ? static_cast<int>(size) : kBlock);
      ScanBlock();
    }
  }

 private:
  PROBE_INLINE void Open(const char* data, int size) {
    data_ = data;
    size_ = size;
    whole_groups_ = size / kWidth;
    if (const int rest = size % kWidth) {
      // Zeros are never counted, only inferred, so they are harmless as padding.
      memset(tail_, 0, sizeof(tail_));
      memcpy(tail_, data + whole_groups_ * kGroupBytes, rest * sizeof(Bits));
    }
  }

  template <int PrefetchBytes, class Visit>
  PROBE_INLINE void ForEachGroup(Visit visit) {
    const char* group = data_;
    Prefetcher ahead = ahead_;  // a local stays in a register
    for (int i = whole_groups_; i > 0; --i, group += kGroupBytes) {
      ahead.Advance<PrefetchBytes>();
      visit(group);
    }
    ahead_ = ahead;
    if (size_ % kWidth) visit(tail_);
  }

  template <class Visit>
  PROBE_INLINE void ForEachVector(Visit visit) {
    ForEachGroup<kComparePrefetch>([&](const char* group) {
#pragma GCC unroll 4
      for (unsigned i = 0; i < sizeof(Bits); ++i) visit(Magnitudes(group + i * kWidth));
    });
  }

  static PROBE_INLINE Vec Magnitudes(const char* at) {
    return V::Load(at) & Lanes::Splat(F::kMagnitudeMask);
  }

  PROBE_INLINE void ScanBlock() {
    PackCodes();
    nonzero_ = nonfinite_ = 0;
    if (max_ >= F::kInfinity) SetNonFiniteAside();
    if (max_ != 0) {
      CountBins();
      CountCastOutcomes();
      AddSquares(record_[kSquares], Squares());
      if (MinKey(min_) > record_[kMinKey]) record_[kMinKey] = MinKey(min_);
      if (max_ > record_[kMaxKey]) record_[kMaxKey] = max_;
    }
    record_[kZeros] += size_ - nonzero_ - nonfinite_;
  }

  // The pass that reads memory. Sets min_ (of the non-zero values), max_, codes_ and squares_.
  PROBE_INLINE void PackCodes() {
    Vec below_min = Lanes::Splat(static_cast<Bits>(-1)), max = {};
    Vec* codes = codes_;
    SquareSums<V, F> squares;
    ForEachGroup<kPackPrefetch>([&](const char* group) {
      Vec values[sizeof(Bits)];
#pragma GCC unroll 4
      for (unsigned i = 0; i < sizeof(Bits); ++i) {
        values[i] = Magnitudes(group + i * kWidth);
        max = Lanes::Max(max, values[i]);
        squares.Add(i, values[i]);
        // Less one, a zero wraps round and so never wins.
        below_min = Lanes::Min(below_min, Lanes::Sub(values[i], Lanes::Splat(1)));
      }
      *codes++ = Codes(values);
    });
    while ((codes - codes_) % kRoundGroups) *codes++ = Vec{};
    codes_end_ = codes;
    min_ = static_cast<Bits>(Smallest(below_min) + 1);
    max_ = Largest(max);
    squares_ = squares.Total();
  }

  // Of the block's finite values.
  PROBE_INLINE double Squares() {
    // Within these, the squares that matter neither overflow float32 nor are flushed.
    const int exponent = kIsFloat16 ? 0 : (max_ >> F::kMantissaBits) - F::kBias;
    const int shift = exponent >= 56 ? -72 : exponent < -40 ? 96 : 0;
    return shift || nonfinite_ ? ScaledSquares(shift) * PowerOfTwo(-2 * shift) : squares_;
  }

  double ScaledSquares(int shift) {
    const Vec infinity = Lanes::Splat(F::kInfinity);
    const auto scale = static_cast<float>(PowerOfTwo(shift));
    SquareSums<V, F> squares;
    ForEachGroup<kComparePrefetch>([&](const char* group) {
#pragma GCC unroll 4
      for (unsigned i = 0; i < sizeof(Bits); ++i) {
        squares.Add(i, Lanes::KeepBelow(Magnitudes(group + i * kWidth), infinity), scale);
      }
    });
    return squares.Total();
  }

  // The codes of one group, in no particular order.
  static PROBE_INLINE Vec Codes(const Vec* values) {
    const auto field = [&](int i) {
      return Lanes::template ShiftRight<F::kMantissaBits>(values[i]);
    };
    if constexpr (sizeof(Bits) == 4) {
      return V::Narrow16(V::Narrow32(field(0), field(1)), V::Narrow32(field(2), field(3)));
    } else if constexpr (kIsFloat16) {
      return V::Float16Codes(values[0], values[1]);
    } else {
      return V::Narrow16(field(0), field(1));
    }
  }

  void SetNonFiniteAside() {
    const Vec infinity = Lanes::Splat(F::kInfinity), largest = Lanes::Splat(F::kInfinity - 1);
    Vec nonfinite = {}, nans = {}, max = {};
    ForEachVector([&](Vec v) {
      nonfinite = Lanes::CountAbove(nonfinite, v, largest);
      nans = Lanes::CountAbove(nans, v, infinity);
      // Less infinity, the finite magnitudes wrap round to lie above all the others.
      max = Lanes::Max(max, Lanes::Sub(v, infinity));
    });
    nonfinite_ = Total(nonfinite);
    record_[kNans] += Total(nans);
    record_[kInfs] += nonfinite_ - Total(nans);
    max_ = static_cast<Bits>(Largest(max) + F::kInfinity);
    if (max_ >= F::kInfinity) max_ = 0;
  }

  // Fills bins_ from low_bin_ to high_bin_, adds them to the record, and sets nonzero_.
  PROBE_INLINE void CountBins() {
    low_bin_ = BinOf<F>(min_);
    high_bin_ = BinOf<F>(max_);
    const int first = low_bin_ > 0 ? low_bin_ : 1;
    const int last = high_bin_ < kBins - 1 ? high_bin_ : kBins - 2;
    for (int bin = first; bin <= last; bin += 16) {
      if (last - bin < 8) {
        CountCodes<1>(bin);
      } else {
        CountCodes<2>(bin);
      }
    }
    if constexpr (!kIsFloat16) {
      if (low_bin_ == 0 || high_bin_ == kBins - 1) CountEndBins(first, last);
    }
    int64_t nonzero = 0;
    for (int bin = low_bin_; bin <= high_bin_; ++bin) {
      record_[bin] += bins_[bin];
      nonzero += bins_[bin];
    }
    nonzero_ = static_cast<int>(nonzero);
  }

  // The end bins take many exponents each, so they are counted by value rather than by code.
  void CountEndBins(int first_inner, int last_inner) {
    constexpr Bits kLastBinStart = Bits{kMaxExponent + F::kBias} << F::kMantissaBits;
    const Counts found = CountFrom(1, kLastBinStart);
    bins_[kBins - 1] = found.second - nonfinite_;
    bins_[0] = found.first - found.second;
    for (int bin = first_inner; bin <= last_inner; ++bin) bins_[0] -= bins_[bin];
  }

  // Sets 8 * Octets bins. Each code becomes one bit of a byte, and the bits are summed in place.
  template <int Octets>
  PROBE_INLINE void CountCodes(int first_bin) {
    const Vec first_code = V::SplatByte(first_bin + kMinExponent + kCodeOffset);
    Sums sums[Octets];
    Prefetcher ahead = ahead_;
    typename V::BitCounter counters[Octets];
    for (const Vec* codes = codes_; codes != codes_end_; codes += kRoundGroups) {
      Vec carries[Octets];
      SumOneHots<Octets, Sums::kLevels>(codes, first_code, sums, carries, ahead);
      for (int o = 0; o < Octets; ++o) counters[o].AddCarry(carries[o]);
    }
    ahead_ = ahead;
    for (int o = 0; o < Octets; ++o) counters[o].Finish(sums[o].level, bins_ + first_bin + 8 * o);
  }

  // Adds 2^Depth vectors of codes to `sums`, and gives the carries that are worth 2^Depth.
  template <int Octets, int Depth>
  static PROBE_INLINE void SumOneHots(const Vec* codes, Vec first_code, Sums* sums, Vec* carries,
                                      Prefetcher& ahead) {
    if constexpr (Depth == 2) ahead.Advance<4 * Octets * kOctetPrefetch>();
    if constexpr (Depth == 0) {
      const Vec index = V::NibbleIndex(*codes, first_code);
      constexpr uint64_t kOneHot = 0x8040201008040201;
      carries[0] = V::LookUp(V::Table(kOneHot, 0), index);
      if constexpr (Octets == 2) carries[1] = V::LookUp(V::Table(0, kOneHot), index);
    } else {
      Vec first[Octets], second[Octets];
      SumOneHots<Octets, Depth - 1>(codes, first_code, sums, first, ahead);
      SumOneHots<Octets, Depth - 1>(codes + (1 << (Depth - 1)), first_code, sums, second, ahead);
      for (int o = 0; o < Octets; ++o) carries[o] = sums[o].Add(Depth - 1, first[o], second[o]);
    }
  }

  PROBE_INLINE void CountCastOutcomes() {
    const auto first_nonzero = static_cast<Bits>(thresholds_.first_nonzero);
    const auto first_normal = static_cast<Bits>(thresholds_.first_normal);
    const auto first_overflow = static_cast<Bits>(thresholds_.first_overflow);
    int nonzero = FiniteFromBins(first_nonzero), normal = FiniteFromBins(first_normal);
    if (nonzero == kUnknown && normal == kUnknown) {
      const Counts found = CountFrom(first_nonzero, first_normal);
      nonzero = found.first - nonfinite_;
      normal = found.second - nonfinite_;
    }
    if (nonzero == kUnknown) nonzero = CountFrom(first_nonzero) - nonfinite_;
    if (normal == kUnknown) normal = CountFrom(first_normal) - nonfinite_;
    int overflow = FiniteFromBins(first_overflow);
    if (overflow == kUnknown) overflow = CountFrom(first_overflow) - nonfinite_;
    record_[kUnderflow] += nonzero_ - nonzero;
    record_[kSubnormal] += nonzero - normal;
    record_[kOverflow] += overflow;
  }

  // How many finite magnitudes are at least `threshold`, where the range and the bins tell.
  static constexpr int kUnknown = -1;
  PROBE_INLINE int FiniteFromBins(Bits threshold) const {
    if (threshold <= min_) return nonzero_;
    if (threshold > max_) return 0;
    const int first = BinOf<F>(threshold);
    if (first == BinOf<F>(static_cast<Bits>(threshold - 1))) return kUnknown;
    int64_t count = 0;
    for (int bin = first; bin <= high_bin_; ++bin) count += bins_[bin];
    return static_cast<int>(count);
  }

  // How many magnitudes, finite or not, are at least `threshold`, which is above zero.
  int CountFrom(Bits threshold) {
    const Vec below = Lanes::Splat(threshold - 1);
    Vec counts = {};
    ForEachVector([&](Vec v) { counts = Lanes::CountAbove(counts, v, below); });
    return Total(counts);
  }

  struct Counts {
    int first, second;
  };
  Counts CountFrom(Bits first, Bits second) {
    const Vec below_first = Lanes::Splat(first - 1), below_second = Lanes::Splat(second - 1);
    Vec from_first = {}, from_second = {};
    ForEachVector([&](Vec v) {
      from_first = Lanes::CountAbove(from_first, v, below_first);
      from_second = Lanes::CountAbove(from_second, v, below_second);
    });
    return {Total(from_first), Total(from_second)};
  }

  // A block is small enough for its counts to fit in 16-bit lanes.
  static PROBE_INLINE int Total(Vec v) {
    return static_cast<int>(Reduce(v, [](Vec a, Vec b) { return Lanes::Add(a, b); }));
  }
  static PROBE_INLINE Bits Smallest(Vec v) {
    return Reduce(v, [](Vec a, Vec b) { return Lanes::Min(a, b); });
  }
  static PROBE_INLINE Bits Largest(Vec v) {
    return Reduce(v, [](Vec a, Vec b) { return Lanes::Max(a, b); });
  }
  template <class Op>
  static PROBE_INLINE Bits Reduce(Vec v, Op op) {
    v = V::FoldTo64(v, op);
    v = op(v, v >> 32);
    if constexpr (sizeof(Bits) == 2) v = op(v, v >> 16);
    return static_cast<Bits>(v[0]);
  }

  Vec codes_[kBlock / kWidth];
  alignas(Vec) char tail_[kGroupBytes];
  int64_t bins_[kBins + 16];  // CountCodes writes whole octets
  const Thresholds& thresholds_;
  int64_t* const record_;
  Prefetcher ahead_;

  // The open block.
  const char* data_;
  const Vec* codes_end_;
  int size_, whole_groups_;
  int nonzero_, nonfinite_;
  int low_bin_, high_bin_;
  Bits min_, max_;
  double squares_;
};

template <class V>
void ScanVectors(const Input& input, const Thresholds& thresholds, int64_t* record) {
  const auto* data = static_cast<const char*>(input.data);
  const FloatMode mode;
  switch (input.dtype) {
    case DType::kFloat16:
      return BlockScanner<V, Float16>(thresholds, record).Scan(data, input.size);
    case DType::kBFloat16:
      return BlockScanner<V, BFloat16>(thresholds, record).Scan(data, input.size);
    case DType::kFloat32:
      return BlockScanner<V, Float32>(thresholds, record).Scan(data, input.size);
    case DType::kFloat64:
      return ScanPortable(input, thresholds, record);
  }
}

}  // namespace
}  // namespace probe::cpu
