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

// Hopper's, unless a test asks for the older cards' code.
#ifndef PROBE_HAS_DPX
#define PROBE_HAS_DPX 1
#endif

template <class Operation, class... Words>
uint32_t OnHalves(Operation operation, Words... words) {
  return uint32_t{uint16_t(operation(words >> 16 ...))} << 16 | uint16_t(operation(words...));
}

inline uint32_t __vminu2(uint32_t a, uint32_t b) {
  return OnHalves([](uint16_t a, uint16_t b) { return std::min(a, b); }, a, b);
}
inline uint32_t __vmaxu2(uint32_t a, uint32_t b) { return ~__vminu2(~a, ~b); }

inline uint32_t __viaddmin_u16x2(uint32_t a, uint32_t b, uint32_t c) {
  return __vminu2(OnHalves(std::plus<uint16_t>(), a, b), c);
}
inline int __viaddmin_s32_relu(uint32_t a, uint32_t b, int c) {
  return std::max(std::min(static_cast<int>(a + b), c), 0);
}
inline uint32_t __viaddmin_s16x2_relu(uint32_t a, uint32_t b, uint32_t c) {
  const auto clamp = [](int16_t sum, int16_t most) { return __viaddmin_s32_relu(sum, 0, most); };
  return OnHalves(clamp, OnHalves(std::plus<uint16_t>(), a, b), c);
}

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
