#include "cpu/sharing.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

namespace probe::cpu {
namespace {

// A task starts with nothing prefetched, so it is as large as lets the threads finish together.
constexpr int64_t kSmallestTaskBytes = 256 << 10, kLargestTaskBytes = 2 << 20, kTasksPerThread = 4;
// Waking a thread takes about as long as scanning this much.
constexpr int64_t kBytesPerThread = 1 << 20;

// The inputs laid end to end and cut into tasks, which splits large ones and groups small ones.
class Job {
 public:
  Job(const std::vector<Input>& inputs, const Visit& visit, int threads)
      : inputs_(inputs.data()), visit_(visit) {
    starts_.reserve(inputs.size() + 1);
    starts_.push_back(0);
    for (const Input& input : inputs) {
      // Padded, so that a cut never falls inside a value or shifts its alignment.
      const int64_t padded = (input.size * BytesPerValue(input.dtype) + 63) / 64 * 64;
      starts_.push_back(starts_.back() + padded);
    }
    const int64_t share = bytes() / (kTasksPerThread * std::max(threads, 1)) / 64 * 64 + 64;
    task_bytes_ = std::clamp(share, kSmallestTaskBytes, kLargestTaskBytes);
    tasks_ = unfinished_ = (bytes() + task_bytes_ - 1) / task_bytes_;
  }

  int64_t bytes() const { return starts_.back(); }

  // A thread that arrives late claims nothing, and so touches none of the caller's memory.
  void Work() {
    for (int64_t task; (task = next_task_.fetch_add(1)) < tasks_;) {
      VisitBytes(task * task_bytes_, std::min((task + 1) * task_bytes_, bytes()));
      std::lock_guard lock(mutex_);
      if (--unfinished_ == 0) finished_.notify_all();
    }
  }

  void Wait() {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return unfinished_ == 0; });
  }

 private:
  void VisitBytes(int64_t begin, int64_t end) {
    size_t i = std::upper_bound(starts_.begin(), starts_.end(), begin) - starts_.begin() - 1;
    for (; starts_[i] < end; ++i) {
      const int width = BytesPerValue(inputs_[i].dtype);
      visit_(i, std::max<int64_t>(begin - starts_[i], 0) / width,
             std::min((end - starts_[i]) / width, inputs_[i].size));
    }
  }

  const Input* const inputs_;
  const Visit& visit_;
  std::vector<int64_t> starts_;
  int64_t task_bytes_, tasks_, unfinished_;
  std::atomic<int64_t> next_task_{0};
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

void Share(const std::vector<Input>& inputs, const Pool& pool, const Visit& visit) {
  const auto job = std::make_shared<Job>(inputs, visit, pool.threads);
  const int64_t threads = std::min<int64_t>(pool.threads, job->bytes() / kBytesPerThread);
  for (int64_t i = 1; i < threads; ++i) pool.schedule([job] { job->Work(); });
  job->Work();
  job->Wait();
}

}  // namespace probe::cpu
