// A rival to the shipped Tally. Zeros, infinities and noise all run the same instructions: 18 for a
// 16-bit value and 21 for a float32.
#pragma once

#include "cuda/tally.cuh"

namespace probe::cuda {

// One thread's sum of the finite values' squares, for the formats that float32 holds. A float16's
// is summed in float32, whose rounding kMaxTilesPerFlush bounds; the others need a double's range.
template <class F>
class SquareSum {
 public:
  __device__ __forceinline__ void Add(uint32_t word) {
    if constexpr (F::kDType == DType::kFloat16) {
      const uint32_t magnitudes = word & 0x7fff7fff;  // as in Tally, so that both share a widening
      AddValue(WidenFloat16(magnitudes));
      AddValue(WidenFloat16(magnitudes >> 16));
    } else if constexpr (F::kDType == DType::kBFloat16) {
      AddValue(word << 16);
      AddValue(word & 0xffff0000);
    } else {
      AddValue(word);
    }
  }
  __device__ __forceinline__ double Total() const { return sum_; }

 private:
  __device__ __forceinline__ void AddValue(uint32_t bits) {
    const float x = __uint_as_float(bits);
    const decltype(sum_) finite = fabsf(x) < __uint_as_float(Float32::kInfinity) ? x : 0;
    sum_ += finite * finite;
  }

  decltype(ToSquare<F>(0)) sum_ = 0;
};

template <class F>
class BranchlessTally {
 public:
  using Bits = typename F::Bits;
  using Word = typename WordFor<Bits>::Type;

  __device__ __forceinline__ explicit BranchlessTally(const Thresholds& thresholds)
      : first_nonzero_(Lift(thresholds.first_nonzero)),
        first_normal_(Lift(thresholds.first_normal)),
        first_overflow_(Lift(thresholds.first_overflow)) {}

  template <int kCount, class Counters>
  __device__ __forceinline__ void Add(const Word (&words)[kCount], Counters& counters) {
#pragma unroll
    for (const Word word : words) AddWord(word, counters);
  }

  // Zeros are free padding: the record's count of them is its size less the non-zero values.
  template <class Counters>
  __device__ __forceinline__ void AddWord(Word word, Counters& counters) {
    if constexpr (F::kDType != DType::kFloat64) squares_.Add(word);
    const Word magnitudes = word & ~kSigns;
    atomicAdd(counters.Own(Row(static_cast<Bits>(magnitudes))), 1u);
    if constexpr (kPaired) atomicAdd(counters.Own(Row(magnitudes >> kWidth)), 1u);

    values_ += kPaired ? 2 : 1;
    nonzero_ += Reached(magnitudes + Lift(1));
    from_nonzero_ += Reached(magnitudes + first_nonzero_);
    from_normal_ += Reached(magnitudes + first_normal_);
    from_overflow_ += Reached(magnitudes + first_overflow_);
    nans_ += Reached(magnitudes + Lift(F::kInfinity + 1));

    // Lifting makes the non-zero values negative for the minimum, the non-finite for the maximum.
    lifted_min_ = SignedMin(lifted_min_, magnitudes + Lift(1));
    lifted_max_ = SignedMax(lifted_max_, magnitudes + Lift(F::kInfinity));
  }

  // Takes the zeros and NaNs out of the rows that they fell in, and hands over the other counts.
  template <class Counters>
  __device__ __forceinline__ void Deposit(Counters& counters) const {
    atomicSub(counters.Own(kTinyRow), values_ - Total(nonzero_));
    atomicSub(counters.Own(kInfRow), Total(nans_));
    atomicAdd(counters.Own(kNanRow), Total(nans_));
    atomicAdd(counters.Own(kOverflowRow), Total(from_overflow_ - nans_));
    atomicAdd(counters.Own(kSurvivorRow), Total(from_nonzero_ - nans_));
    atomicAdd(counters.Own(kSubnormalRow), Total(from_nonzero_ - from_normal_));
    __syncthreads();  // the infinities are counted, and can be taken out too
    if (threadIdx.x < Counters::kCopies) {
      atomicSub(counters.Own(kOverflowRow), *counters.Own(kInfRow));
      atomicSub(counters.Own(kSurvivorRow), *counters.Own(kInfRow));
    }
  }

  __device__ __forceinline__ double Squares() const { return squares_.Total(); }

  // The smallest non-zero magnitude; at least F::kInfinity where none is finite.
  __device__ __forceinline__ Word Smallest() const {
    const Word lifted = kPaired ? SignedMin(lifted_min_, lifted_min_ >> kShift) : lifted_min_;
    const Bits magnitude = static_cast<Bits>(lifted - Lift(1));
    return magnitude ? magnitude : F::kInfinity;
  }

  // The largest finite magnitude.
  __device__ __forceinline__ Word Largest() const {
    const Word lifted = kPaired ? SignedMax(lifted_max_, lifted_max_ >> kShift) : lifted_max_;
    return static_cast<Bits>(lifted - Lift(F::kInfinity));
  }

 private:
  static constexpr int kWidth = 8 * sizeof(Bits);
  static constexpr bool kPaired = sizeof(Word) > sizeof(Bits);
  static constexpr int kShift = kPaired ? kWidth : 0;
  static constexpr Word kOnes = Word{1} << kShift | 1;
  static constexpr Word kSigns = kOnes << (kWidth - 1);

  __device__ __forceinline__ static uint32_t Row(Bits magnitude) {
    return F::kDType == DType::kFloat64 && magnitude >= F::kInfinity ? kInfRow
                                                                     : ExponentRow<F>(magnitude);
  }

  // What to add to magnitudes so that those at or above `threshold` gain the sign bit.
  // A threshold is at least 1, so no carry passes from one value of a pair to the other.
  __device__ __forceinline__ static constexpr Word Lift(uint64_t threshold) {
    return kSigns - kOnes * static_cast<Word>(threshold);
  }
  __device__ __forceinline__ static uint32_t Reached(Word lifted) {
    return static_cast<uint32_t>((lifted & kSigns) >> (kWidth - 1));
  }
  __device__ __forceinline__ static uint32_t Total(uint32_t count) {
    return kPaired ? (count & 0xffff) + (count >> 16) : count;
  }
  __device__ __forceinline__ static Word SignedMin(Word a, Word b) {
    if constexpr (kPaired) return __vmins2(a, b);
    return IsLess(a, b) ? a : b;
  }
  __device__ __forceinline__ static Word SignedMax(Word a, Word b) {
    if constexpr (kPaired) return __vmaxs2(a, b);
    return IsLess(a, b) ? b : a;
  }
  __device__ __forceinline__ static bool IsLess(Word a, Word b) {
    if constexpr (sizeof(Word) == 8) return static_cast<int64_t>(a) < static_cast<int64_t>(b);
    return static_cast<int>(a) < static_cast<int>(b);
  }

  const Word first_nonzero_, first_normal_, first_overflow_;
  SquareSum<F> squares_;
  uint32_t values_ = 0;
  // For 16-bit formats each of these is a pair of 16-bit counts.
  uint32_t nonzero_ = 0, from_nonzero_ = 0, from_normal_ = 0, from_overflow_ = 0, nans_ = 0;
  Word lifted_min_ = Lift(1), lifted_max_ = Lift(F::kInfinity);
};

}  // namespace probe::cuda
