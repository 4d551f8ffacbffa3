// Runs a kernel's threads on the host, as fibers that change over only where CUDA makes threads
// wait for each other. Each runs as far ahead as it may, which is what exposes a missing barrier.
#pragma once

#include <stdint.h>

#include <cfenv>
#include <functional>

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, gridDim;

namespace emulator {

// How many 16-byte loads kernels have made: what it costs them to read tensors.
inline uint64_t vector_loads = 0;

// Called once, when the next block has ended: the host goes on while a kernel runs.
inline void (*after_next_block)() = nullptr;

// Which warps get to run ahead of the others.
enum class Order { kFirstWarpFirst, kLastWarpFirst, kShuffled };

// TensorFlow's threads flush subnormals to zero, which a GPU does only where its code says so.
class DefaultFloatingPoint {
 public:
  DefaultFloatingPoint() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatingPoint() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// One launch at a time. Aborts on a deadlock.
void RunGrid(unsigned blocks, unsigned threads, Order order, const std::function<void()>& kernel);

void WaitForBlock();

// Gives this lane's value and takes lane `source`'s. Every lane of the warp must call it.
uint64_t ExchangeInWarp(uint64_t value, unsigned source);

}  // namespace emulator
