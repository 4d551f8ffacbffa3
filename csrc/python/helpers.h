// Threads for one scan that Python asks for, where no framework lends its pool.
#pragma once

#include <system_error>
#include <thread>
#include <vector>

#include "cpu/sharing.h"

namespace probe {

class Helpers {
 public:
  ~Helpers() {
    for (std::thread& helper : started_) helper.join();
  }

  cpu::Pool PoolOf(int threads) {
    return {threads, [this](std::function<void()> task) {
              try {
                started_.emplace_back(std::move(task));
              } catch (const std::system_error&) {
                // No thread to be had: the caller does its share.
              }
            }};
  }

 private:
  std::vector<std::thread> started_;
};

}  // namespace probe
