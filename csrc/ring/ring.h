// Where records wait between the step that made them and the thread that writes the log.
//
// Each row has a tag, whose meaning only probe/_recording/sites.py knows. Steps never wait for the
// reader: if it falls a whole ring behind, the oldest rows are lost, and it is told so.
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

  // Holds at least `capacity` rows. Only one step in `every` is scanned.
  virtual void Open(const Limits& limits, int64_t every, int64_t capacity) = 0;
  virtual void SetStep(int run, int64_t step) = 0;
  // Gives whether it has seen to the call's `peaks`.
  virtual bool Append(const Call& call, const Executor& executor) = 0;
  // Fills `kept` from the call's tensors (core/kept.h), unless Append would skip them.
  virtual void Keep(const Call& call, Keeping what, float* kept, const Executor& executor) = 0;
  // These two see only the calls that have finished. Neither waits for the device.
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
