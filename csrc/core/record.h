// What a scan takes and what it gives. Compiled for the host, by nvcc and by NVRTC, which has no
// standard library. probe/_core/record.py mirrors this layout.
#pragma once

#ifdef __CUDACC_RTC__
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using int64_t = long long;
using uint64_t = unsigned long long;
#else
#include <stdint.h>
#endif

#ifdef __CUDACC__
#define PROBE_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that no copy built for a wider instruction set is shared by the linker.
#define PROBE_INLINE inline __attribute__((always_inline))
#endif

namespace probe {

enum class DType : int { kFloat16, kBFloat16, kFloat32, kFloat64 };
constexpr int kDTypes = 4;

constexpr int kBins = 128;
constexpr int kMinExponent = -64;
constexpr int kMaxExponent = kMinExponent + kBins - 1;

// A record is int64[kRecordWidth]: the histogram, then these. An all-zero record is empty, and two
// records merge by adding the counts and the squares, and taking the larger of each key.
enum Field : int {
  kSize = kBins,
  kZeros,
  kNans,
  kInfs,
  kOverflow,
  kUnderflow,
  kSubnormal,
  kMinKey,  // MinKey() of the smallest finite non-zero magnitude
  kMaxKey,  // the largest finite magnitude
  // The sum of the finite values' squares, as the bits of doubles. A float64's square may not fit
  // in one, so values far from 1 are scaled by 2^kSquaresShift, up or down, and summed apart.
  kSquares,
  kTinySquares,
  kHugeSquares,
  kErrorSquares,  // the same sum, of what rounding changed. Only core/scaled.h fills it.
  kRecordWidth
};
constexpr int kSquareSums = kErrorSquares - kSquares;
constexpr int kSquaresShift = 600;

template <class To, class From>
PROBE_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

PROBE_INLINE void AddSquares(int64_t& field, double squares) {
  field = BitCast<int64_t>(BitCast<double>(field) + squares);
}

// A "magnitude" is a value's bits without the sign; magnitudes order as absolute values do.
PROBE_INLINE int64_t MinKey(uint64_t magnitude) {
  return 0x7fffffffffffffffLL - static_cast<int64_t>(magnitude);
}

// Where a cast to the target changes its outcome, as magnitudes of the source dtype.
// 1 <= first_nonzero <= first_normal <= first_overflow <= the magnitude of infinity.
struct Thresholds {
  uint64_t first_nonzero;
  uint64_t first_normal;
  uint64_t first_overflow;
};

struct Limits {
  Thresholds by_dtype[kDTypes];
};

// A contiguous run of values.
struct Input {
  const void* data;
  int64_t size;
  DType dtype;
  uint32_t row = 0;  // the length of its last axis; 0 if it is all one row
};

PROBE_INLINE uint32_t RowOf(int64_t last_axis) { return last_axis >> 32 ? 0 : last_axis; }

PROBE_INLINE int BytesPerValue(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

PROBE_INLINE void Merge(int64_t* into, const int64_t* from) {
  for (int i = 0; i < kMinKey; ++i) into[i] += from[i];
  for (int i = kMinKey; i < kSquares; ++i) into[i] = from[i] > into[i] ? from[i] : into[i];
  for (int i = kSquares; i < kRecordWidth; ++i) AddSquares(into[i], BitCast<double>(from[i]));
}

}  // namespace probe
