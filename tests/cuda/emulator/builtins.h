// What CUDA C++ gives a kernel, for a host compiler. Only what csrc/cuda/kernels.cu uses.
#pragma once

#include <algorithm>
#include <atomic>
#include <cassert>
#include <cmath>
#include <cstring>
#include <utility>

#include "threads.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("emulated_shared")))

// Aligned as on a GPU, so that UBSan reports a load that would fault there.
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline uint4 __ldg(const uint4* address) {
  ++emulator::vector_loads;
  return {address->x, address->y, address->z, address->w};
}

inline int64_t __ldcg(const int64_t* address) { return *address; }

inline void __syncthreads() { emulator::WaitForBlock(); }

// Other threads of the host may be reading pinned memory.
inline void __threadfence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
inline void __threadfence_system() { __threadfence(); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  assert(mask == 0xffffffff);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  bits = emulator::ExchangeInWarp(bits, threadIdx.x ^ distance);
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

// Fibers never change over inside one of these.
template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}
template <class T>
T atomicSub(T* address, T value) {
  return std::exchange(*address, *address - value);
}
template <class T>
T atomicMax(T* address, T value) {
  return std::exchange(*address, T{std::max(*address, value)});
}

inline uint32_t __vmins2(uint32_t a, uint32_t b) {
  const uint16_t low = std::min<int16_t>(a, b), high = std::min<int16_t>(a >> 16, b >> 16);
  return uint32_t{high} << 16 | low;
}
inline uint32_t __vmaxs2(uint32_t a, uint32_t b) { return ~__vmins2(~a, ~b); }

inline float __uint_as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

// PTX's cvt.f32.f16. Like the GPU, it does not keep a NaN's payload.
inline uint32_t WidenFloat16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const uint32_t sign = uint32_t{bits} >> 15 << 31;
  if (exponent == 31) return mantissa ? 0x7fffffff : sign | 0x7f800000;
  const float value =
      exponent ? (1024 + mantissa) * 0x1p-25f * (1 << exponent) : mantissa * 0x1p-24f;
  uint32_t wide;
  std::memcpy(&wide, &value, sizeof(wide));
  return sign | wide;
}
