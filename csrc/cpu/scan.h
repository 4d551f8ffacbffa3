// Scanning a list of tensors in host memory, on several threads.
#pragma once

#include <functional>
#include <vector>

#include "cpu/dispatch.h"

namespace probe::cpu {

// Someone else's thread pool. `threads` counts the calling thread.
struct Pool {
  int threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

// Overwrites `records` (inputs.size() x kRecordWidth). The caller works too, and never waits for a
// task that has not started, so it may itself be one of a busy pool's threads.
void Scan(const std::vector<Input>& inputs, const Limits& limits, int64_t* records,
          const Pool& pool, Kernel kernel = ActiveInstructionSet().kernel);

}  // namespace probe::cpu
