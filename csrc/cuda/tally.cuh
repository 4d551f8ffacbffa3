// One thread's counting. Zeros, underflow and subnormals are common, and take no branch. Only
// values that overflow or are not finite do, and tests/cuda/test_machine_code.py bounds both paths.
#pragma once

#include "cuda/counters.cuh"
#include "cuda/magnitudes.cuh"

namespace probe::cuda {

#ifdef __CUDACC__
// The bits of a float16 widened to float32, which is exact and makes its subnormals normal.
// Written out because NVRTC comes without cuda_fp16.h.
__device__ __forceinline__ uint32_t WidenFloat16(uint16_t bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return __float_as_uint(wide);
}
#endif

__device__ __forceinline__ double WidenBFloat16(uint16_t bits) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  double wide;  // read from either half of a register, with no shift
  asm("cvt.f64.bf16 %0, %1;" : "=d"(wide) : "h"(bits));
  return wide;
#else
  return __uint_as_float(uint32_t{bits} << 16);
#endif
}

// The row of a finite magnitude's exponent. Zeros fall in a row of the lowest bin.
template <class F>
__device__ __forceinline__ uint32_t ExponentRow(typename F::Bits magnitude) {
  if constexpr (F::kDType == DType::kFloat16) {
    return (WidenFloat16(magnitude) >> Float32::kMantissaBits) & kInfRow;
  } else if constexpr (F::kDType == DType::kFloat64) {
    return BinOf<F>(magnitude) + kMinExponent + Float32::kBias;
  } else {
    return (magnitude >> F::kMantissaBits) & kInfRow;
  }
}

// Widening leaves a float16's zeros alone in kTinyRow, so they need no count of their own.
template <class F>
constexpr bool kHasTinyValues = F::kDType != DType::kFloat16;

// A value, in the type that sums its square. A float16's is float32, whose rounding
// kMaxTilesPerFlush bounds. The others need a double's range.
template <class F>
__device__ __forceinline__ auto ToSquare(typename F::Bits bits) {
  if constexpr (F::kDType == DType::kFloat16) {
    return __uint_as_float(WidenFloat16(bits));
  } else if constexpr (F::kDType == DType::kBFloat16) {
    return WidenBFloat16(bits);
  } else {
    return double{__uint_as_float(bits)};
  }
}

template <class F>
class Tally {
  using M = Magnitudes<F>;

 public:
  using Bits = typename F::Bits;
  using Word = typename M::Word;

  __device__ __forceinline__ explicit Tally(const Thresholds& thresholds)
      : first_nonzero_(M::Bar(thresholds.first_nonzero)),
        first_normal_(M::Bar(thresholds.first_normal)),
        first_overflow_(M::Bar(thresholds.first_overflow)) {}

  // Zeros are free padding: the record's count of them is its size less all the other values.
  template <int kCount, class Counters>
  __device__ __forceinline__ void Add(Word (&words)[kCount], Counters& counters) {
#pragma unroll
    for (Word& word : words) word &= ~M::kSigns;
    Word largest = LargestOf(words);
    if (M::Reached(largest, first_overflow_)) {
      TakeOutNonFinite(words, counters);
      largest = LargestOf(words);
    }
    largest_ = M::Max(largest_, largest);
    zeros_ += kCount * M::kOnes;
#pragma unroll
    for (const Word word : words) AddFinite(word, counters);
  }

  // Hands over what was counted in registers.
  template <class Counters>
  __device__ __forceinline__ void Deposit(Counters& counters) const {
    if constexpr (kHasTinyValues<F>) atomicSub(counters.Own(kTinyRow), M::Total(zeros_));
    atomicAdd(counters.Own(kSurvivorRow), M::Total(from_nonzero_));
    atomicAdd(counters.Own(kSubnormalRow), M::Total(from_nonzero_ - from_normal_));
  }

  // The smallest finite non-zero magnitude; at least F::kInfinity where there is none.
  __device__ __forceinline__ Word Smallest() const {
    const Bits rank = M::kPaired ? M::Min(least_rank_, least_rank_ >> 16) : least_rank_;
    return rank < F::kInfinity ? rank + 1 : F::kInfinity;
  }

  // The largest finite magnitude.
  __device__ __forceinline__ Word Largest() const {
    return static_cast<Bits>(M::kPaired ? M::Max(largest_, largest_ >> 16) : largest_);
  }

  // Of the finite values, for the formats that float32 holds.
  __device__ __forceinline__ double Squares() const { return squares_; }

 private:
  template <int kCount>
  __device__ __forceinline__ static Word LargestOf(const Word (&magnitudes)[kCount]) {
    Word largest = magnitudes[0];
#pragma unroll
    for (int i = 1; i < kCount; ++i) largest = M::Max(largest, magnitudes[i]);
    return largest;
  }

  // Counts what overflows, and counts and turns to zeros what is not finite.
  template <int kCount, class Counters>
  __device__ __forceinline__ void TakeOutNonFinite(Word (&words)[kCount],
                                                   Counters& counters) const {
    uint32_t from_overflow = 0, from_infinity = 0, nans = 0;
#pragma unroll
    for (Word& magnitudes : words) {
      const uint32_t too_large = M::Reached(magnitudes, first_overflow_);
      const uint32_t not_finite = M::Reached(magnitudes, M::Bar(F::kInfinity), too_large);
      from_overflow += too_large;
      from_infinity += not_finite;
      nans += M::Reached(magnitudes, M::Bar(F::kInfinity + 1), not_finite);
      magnitudes = M::Without(magnitudes, not_finite);
    }
    atomicAdd(counters.Own(kOverflowRow), M::Total(from_overflow - from_infinity));
    atomicAdd(counters.Own(kInfRow), M::Total(from_infinity - nans));
    atomicAdd(counters.Own(kNanRow), M::Total(nans));
  }

  template <class Counters>
  __device__ __forceinline__ void AddFinite(Word magnitudes, Counters& counters) {
    atomicAdd(counters.Own(ExponentRow<F>(static_cast<Bits>(magnitudes))), 1u);
    if constexpr (M::kPaired) atomicAdd(counters.Own(ExponentRow<F>(magnitudes >> 16)), 1u);

    zeros_ -= M::Nonzero(magnitudes);
    from_nonzero_ += M::Reached(magnitudes, first_nonzero_);
    from_normal_ += M::Reached(magnitudes, first_normal_);
    least_rank_ = M::LeastRank(least_rank_, magnitudes);

    if constexpr (F::kDType != DType::kFloat64) AddSquare(magnitudes);
    if constexpr (M::kPaired) AddSquare(magnitudes >> 16);
  }

  __device__ __forceinline__ void AddSquare(Bits magnitude) {
    const auto x = ToSquare<F>(magnitude);
    squares_ += x * x;
  }

  const Word first_nonzero_, first_normal_, first_overflow_;
  // For 16-bit formats each of these is a pair.
  uint32_t zeros_ = 0, from_nonzero_ = 0, from_normal_ = 0;
  Word least_rank_ = M::kRankOfZero, largest_ = 0;
  decltype(ToSquare<F>(0)) squares_ = 0;
};

}  // namespace probe::cuda
