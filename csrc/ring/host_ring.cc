#include "ring/host_ring.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>

#include "ring/peaks.h"

namespace probe::ring {
namespace {

double Mean(const Input& input) {
  double sum = 0;
  for (int64_t i = 0; i < input.size; ++i) sum += ValueAt(input, i);
  return sum / input.size;
}

class HostRing : public Ring {
 public:
  void Open(const Limits& limits, int64_t every, int64_t capacity) override {
    const std::lock_guard lock(mutex_);
    limits_ = limits;
    every_ = every;
    capacity_ = capacity;
  }

  void SetStep(int run, int64_t step) override {
    const std::lock_guard lock(mutex_);
    steps_[run % kRunSlots] = step;
  }

  bool Append(const Call& call, const Executor& executor) override {
    if (executor.is_gpu) throw std::runtime_error("a step that began on the CPU moved to a GPU");
    std::unique_lock lock(mutex_);
    if (!every_) return false;
    const size_t count = IsDue(call) && (!call.enabled || *call.enabled) ? call.tensors.size() : 0;
    const Limits limits = limits_;
    lock.unlock();

    const std::unique_ptr<int64_t[]> records(new int64_t[count * kRecordWidth]);
    if (count) cpu::Scan(call.tensors, limits, records.get(), executor.pool);
    if (count && call.peaks) WritePeaks(call.tensors, records.get(), call.peaks);
    for (size_t i = 0; call.padding && i < count; ++i) {
      for (int field : {kSize, kZeros}) records[i * kRecordWidth + field] -= call.padding[i];
    }
    int64_t end[kRecordWidth] = {};
    if (call.ends_step) {
      end[kLoss] = BitCast<int64_t>(Mean(call.loss));
      end[kLossScale] = BitCast<int64_t>(Mean(call.loss_scale));
    }

    lock.lock();
    if (!every_) return count > 0;
    if (static_cast<int64_t>(unread_.tags.size()) >= capacity_) unread_ = {{}, {}, true};
    if (unread_.rows.empty()) unread_.rows.reserve(last_taken_);
    Add(records.get(), count, call.first_tag);
    if (call.ends_step) {
      end[kStep] = steps_[call.run % kRunSlots]++;
      Add(end, 1, call.first_tag + call.tensors.size());
    }
    return count > 0;
  }

  void Keep(const Call& call, Keeping what, float* kept, const Executor& executor) override {
    if (const std::lock_guard lock(mutex_); executor.is_gpu || !every_ || !IsDue(call)) return;
    std::vector<float*> copies;
    for (const Input& tensor : call.tensors) {
      copies.push_back(std::exchange(kept, kept + KeptValues(tensor.size)));
    }
    cpu::Share(call.tensors, executor.pool, [&](size_t i, int64_t first, int64_t last) {
      const float* values = static_cast<const float*>(call.tensors[i].data);
      float* copy = copies[i] + first;
      if (what == Keeping::kCopy) {
        std::copy(values + first, values + last, copy);
      } else {
        std::transform(values + first, values + last, copy, copy, std::minus<>());
      }
    });
  }

  int64_t Unread() override {
    const std::lock_guard lock(mutex_);
    return unread_.tags.size();
  }

  Rows Take() override {
    const std::lock_guard lock(mutex_);
    // With room to spare, so that a steady run fills it without growing it.
    last_taken_ = unread_.rows.size() * 3 / 2;
    return std::exchange(unread_, {});
  }

  void Close() override {
    const std::lock_guard lock(mutex_);
    every_ = 0;
  }

  void Release() override { Take(); }

 private:
  bool IsDue(const Call& call) {
    return call.run == kNoRun || (steps_[call.run % kRunSlots] - call.follows_end) % every_ == 0;
  }

  void Add(const int64_t* rows, size_t count, int64_t first_tag) {
    unread_.rows.insert(unread_.rows.end(), rows, rows + count * kRecordWidth);
    for (size_t i = 0; i < count; ++i) unread_.tags.push_back(first_tag + i);
  }

  std::mutex mutex_;
  Limits limits_ = {};
  int64_t every_ = 0, capacity_ = 0;
  std::map<int, int64_t> steps_;
  Rows unread_;
  size_t last_taken_ = 0;
};

}  // namespace

std::shared_ptr<Ring> NewHostRing() { return std::make_shared<HostRing>(); }

}  // namespace probe::ring
