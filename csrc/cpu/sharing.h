// Sharing the values of a list of tensors in host memory among several threads.
#pragma once

#include <functional>
#include <vector>

#include "core/record.h"

namespace probe::cpu {

// Someone else's thread pool. `threads` counts the calling thread.
struct Pool {
  int threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

// Takes a tensor's index, and the range of its values to work on.
using Visit = std::function<void(size_t index, int64_t first, int64_t last)>;

// Visits every value once. The caller works too, and never waits for a task that has not started,
// so it may itself be one of a busy pool's threads.
void Share(const std::vector<Input>& inputs, const Pool& pool, const Visit& visit);

}  // namespace probe::cpu
