// What translated kernels are made of. A register is 64 bits, whatever it holds.
#pragma once

#include "thread.h"

using namespace ptx;

struct bfloat16 {
  uint16_t bits;
  bfloat16() = default;
  bfloat16(float value) {
    const auto wide = __builtin_bit_cast(uint32_t, value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t{bits} << 16); }
};

template <class T>
T Get(uint64_t bits) {
  T value;
  __builtin_memcpy(&value, &bits, sizeof(value));
  return value;
}

// Signed integers are extended, as a load into a wider register extends them.
template <class T>
uint64_t Put(T value) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(value));
  return T(0.5) == T(0) ? uint64_t(value) : bits;
}

template <class T>
T Min(T a, T b) {
  return a != a || b < a ? b : a;
}

template <class T>
T Max(T a, T b) {
  return a != a || b > a ? b : a;
}

template <class T>
T Abs(T value) {
  return value <= 0 ? T(0 - value) : value;
}

template <class T>
int LeadingZeros(T value) {
  return 8 * sizeof(T) - (value ? 64 - __builtin_clzll(value) : 0);
}

inline float FlushToZero(float value) { return Abs(value) < 0x1p-126f ? value * 0 : value; }

// A float converts to the nearest integer that the type holds, and NaN to zero.
template <class T>
T Saturate(double value) {
  constexpr bool kSigned = T(-1) < 0;
  constexpr T kMost = ~uint64_t{0} >> (64 - 8 * sizeof(T) + kSigned), kLeast = T(~kMost);
  return value != value ? 0 : value >= kMost ? kMost : value <= kLeast ? kLeast : T(value);
}

// Each nibble of `selector` picks a byte, and its top bit asks for that byte's sign instead.
inline uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const int8_t byte = (uint64_t{high} << 32 | low) >> 8 * (selector & 7);
    result |= uint32_t{uint8_t(selector & 8 ? byte >> 7 : byte)} << 8 * i;
  }
  return result;
}

enum class Shuffle { up, down, bfly, idx };

// The lane that a shuffle reads, or -1 if that is out of range.
inline int SourceLane(Shuffle mode, int lane, int operand, int bounds) {
  const int segment = bounds >> 8 & 31, limit = (lane & segment) | (bounds & 31 & ~segment);
  const int sources[] = {lane - operand, lane + operand, lane ^ operand,
                         (lane & segment) | (operand & 31 & ~segment)};
  const int source = sources[int(mode)];
  return (mode == Shuffle::up ? source >= limit : source <= limit) ? source : -1;
}

inline uint32_t Ballot(const Thread& thread) {
  uint32_t votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= (thread.taken[lane] & 1) << lane;
  return votes & thread.members;
}

#define PAUSE(why)               \
  {                              \
    __label__ resume;            \
    thread.state = why;          \
    thread.resume_at = &&resume; \
    return;                      \
  resume:                        \
    thread.state = State::kDone; \
  }

#define EXCHANGE(value, lanes) \
  thread.given = value;        \
  thread.members = lanes;      \
  PAUSE(State::kAtExchange)
