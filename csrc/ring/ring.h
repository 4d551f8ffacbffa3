// Where records wait between the step that made them and the thread that writes the log.
//
// Each row has a tag, whose meaning only probe/_recording/sites.py knows.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "core/kept.h"
#include "core/step_row.h"
#include "cpu/scan.h"

namespace probe::ring {

// One call of the op. The tensors get a row each, tagged from `first_tag` on.
struct Call {
  std::vector<Input> tensors;
  int first_tag = 0;
  int run = kNoRun;          // the tensors are skipped on the steps that this run leaves out
  bool ends_step = false;    // with one more row, and the next tag
  bool follows_end = false;  // it belongs to the step that has just ended
  Input loss = {}, loss_scale = {};
  const int64_t* enabled = nullptr;  // the tensors are skipped if this holds 0
  const double* padding = nullptr;   // for each tensor, how many of its zeros not to count
  double* peaks = nullptr;           // see core/peaks.h
};

// What a call runs on: a stream if `is_gpu`, and otherwise a pool.
struct Executor {
  bool is_gpu = false;
  void* stream = nullptr;
  cpu::Pool pool;
};

struct Rows {
  std::vector<int64_t> rows, tags;
  bool lost_before = false;
};

// It starts closed, and while it is closed it ignores calls and holds almost no memory.
class Ring {
 public:
  virtual ~Ring() = default;

  // Only one step in `every` is scanned. If the ring `is_drained`, a thread takes its rows as they
  // come, and none is lost: a step that is far ahead waits for that thread (ring/backlog.h).
  // Otherwise a reader that is `capacity` rows behind loses the oldest, and is told so.
  virtual void Open(const Target& target, int64_t every, int64_t capacity, bool is_drained) = 0;
  // Loads and allocates on this CUDA device, now and at each Open, what the first call would have.
  // Within a step that could deadlock against NCCL. A failure becomes a complaint.
  virtual void Start(int /*ordinal*/) {}
  virtual void SetStep(int run, int64_t step) = 0;
  // Gives whether it has seen to the call's `peaks`.
  virtual bool Append(const Call& call, const Executor& executor) = 0;
  // Fills `kept` from the call's tensors (core/kept.h), unless Append would skip them.
  virtual void Keep(const Call& call, Keeping what, float* kept, const Executor& executor) = 0;
  // These two see only the calls that have finished. Neither waits for the device.
  // Take gives the oldest rows, and of a ring that is drained may leave some for the next time.
  virtual int64_t Unread() = 0;
  virtual Rows Take() = 0;
  // Ignores further calls. Those under way may still finish, so Release must wait for them.
  virtual void Close() = 0;
  virtual void Release() = 0;

  // A call never fails, because that would end the training. It leaves its reason here.
  void Complain(const std::string& reason) {
    const std::lock_guard lock(complaint_mutex_);
    complaint_ = reason;
  }
  std::string TakeComplaint() {
    const std::lock_guard lock(complaint_mutex_);
    return std::move(complaint_);
  }

 private:
  std::mutex complaint_mutex_;
  std::string complaint_;
};

}  // namespace probe::ring
