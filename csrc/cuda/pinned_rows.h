// The rows in pinned host memory, where the kernel writes them itself (append_block.cuh). So a step
// makes no copy and no wait, and reading the rows takes no call to the driver.
#pragma once

#include <unistd.h>

#include <memory>

#include "cuda/batch.h"
#include "ring/backlog.h"

namespace probe::cuda {

// Nothing can hold a GPU back, so the rows are moved on to a backlog before it laps them.
class PinnedRows : public std::enable_shared_from_this<PinnedRows> {
 public:
  // With a context current. Tells `state` where the rows are.
  void Allocate(int64_t capacity, RingState& state);
  // Once no launch can be writing them.
  void Free();

  // Starts a thread that moves the rows until they are freed. It needs neither the GIL nor the
  // driver, and so keeps up where the reader cannot.
  void KeepMoving();

  int64_t Unread();
  ring::Rows Take();
  ring::Backlog& backlog() { return backlog_; }

 private:
  bool MoveIfFilling(int generation);
  void Move();
  int64_t Published() const;
  int64_t OldestIntact() const;

  ring::Backlog backlog_;
  std::mutex mutex_;  // never held while launching, so that the reader never waits for a launch
  int64_t* memory_ = nullptr;
  int64_t capacity_ = 0, read_ = 0;
  int generation_ = 0;  // of `memory_`
  const pid_t process_ = getpid();
};

}  // namespace probe::cuda
