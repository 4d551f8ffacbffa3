// Comparing magnitudes a machine word at a time: two 16-bit values share each instruction.
#pragma once

#include "core/classify.h"

// Hopper's DPX instructions add, clamp and compare in one. Older cards, and newer ones from sm_110
// on, emulate them.
#if !defined(PROBE_HAS_DPX) && defined(__CUDA_ARCH__)
#define PROBE_HAS_DPX (__CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1100)
#endif

namespace probe::cuda {

template <class Bits>
struct WordFor {
  using Type = Bits;
};
template <>
struct WordFor<uint16_t> {
  using Type = uint32_t;
};

template <class F>
struct Magnitudes {
  using Bits = typename F::Bits;
  using Word = typename WordFor<Bits>::Type;

  static constexpr int kWidth = 8 * sizeof(Bits);
  static constexpr bool kPaired = sizeof(Word) > sizeof(Bits);
  static constexpr Word kOnes = kPaired ? 0x10001 : 1;
  static constexpr Word kSigns = kOnes << (kWidth - 1);

  // A threshold, which is at least 1, in the form that Reached takes.
  __device__ __forceinline__ static constexpr Word Bar(uint64_t threshold) {
#if PROBE_HAS_DPX
    if constexpr (sizeof(Word) == 4) return kOnes * static_cast<Bits>(1 - threshold);
#endif
    return kSigns - kOnes * static_cast<Word>(threshold);
  }

  // 1 in the place of each magnitude that is at or above the bar, and otherwise 0. `lower` may be
  // the result for a lower bar, which spares a constant: an instruction holds only one.
  __device__ __forceinline__ static uint32_t Reached(Word magnitudes, Word bar,
                                                     [[maybe_unused]] uint32_t lower = kOnes) {
#if PROBE_HAS_DPX
    if constexpr (kPaired) return __viaddmin_s16x2_relu(magnitudes, bar, lower);
    if constexpr (kWidth == 32) return __viaddmin_s32_relu(magnitudes, bar, lower);
#endif
    // The sum gains the sign bit, and no carry passes from one value of a pair to the other.
    return static_cast<uint32_t>(((magnitudes + bar) & kSigns) >> (kWidth - 1));
  }

  __device__ __forceinline__ static uint32_t Nonzero(Word magnitudes) {
#if PROBE_HAS_DPX
    if constexpr (kPaired) return Min(magnitudes, kOnes);
#endif
    return Reached(magnitudes, Bar(1));
  }

  // The count that a sum of Reached's results stands for.
  __device__ __forceinline__ static uint32_t Total(uint32_t sum) {
    return kPaired ? (sum & 0xffff) + (sum >> 16) : sum;
  }

  // With zeros where `reached` has ones.
  __device__ __forceinline__ static Word Without(Word magnitudes, uint32_t reached) {
    return magnitudes & ~(reached * Word{F::kMagnitudeMask});
  }

  __device__ __forceinline__ static Word Max(Word a, Word b) {
    if constexpr (kPaired) return __vmaxu2(a, b);
    return a > b ? a : b;
  }
  __device__ __forceinline__ static Word Min(Word a, Word b) {
    if constexpr (kPaired) return __vminu2(a, b);
    return a < b ? a : b;
  }

  // A least non-zero magnitude is kept as a rank: an order in which zero comes last.
  static constexpr Word kRankOfZero = ~Word{0};
  __device__ __forceinline__ static Word LeastRank(Word rank, Word magnitudes) {
#if PROBE_HAS_DPX
    if constexpr (kPaired) return __viaddmin_u16x2(magnitudes, kRankOfZero, rank);
#endif
    return Min(rank, kPaired ? (magnitudes + (kSigns - kOnes)) ^ kSigns : magnitudes - 1);
  }
};

}  // namespace probe::cuda
