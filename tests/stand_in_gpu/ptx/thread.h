// What the driver and a translated kernel know of each other.
#pragma once

#include <stdint.h>

namespace ptx {

enum class State { kReady, kAtExchange, kAtBarrier, kDone };

// A thread runs until it must wait for others. It then returns, and is later called again.
struct Thread {
  uint32_t nctaid[3], ntid[3], ctaid[3], tid[3], laneid;
  const char* const* arguments;
  char* shared;
  void* registers;
  void* resume_at;
  State state;
  uint32_t given, members;  // at an exchange: this lane's value, and the lanes that take part
  uint32_t taken[32];       // after it: every lane's value
};

// A translation exports one of these, as `kernel`.
struct Kernel {
  void (*run)(Thread&);
  uint32_t register_bytes;
  const uint32_t* argument_bytes;  // ends with 0
};

// Shared memory that is sized at the launch starts halfway.
constexpr uint32_t kSharedBytes = 1 << 19;

}  // namespace ptx
