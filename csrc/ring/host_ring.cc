#include "ring/host_ring.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "ring/backlog.h"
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
  void Open(const Target& target, int64_t every, int64_t capacity, bool is_drained) override {
    const std::lock_guard lock(mutex_);
    target_ = target;
    every_ = every;
    backlog_.Open(capacity, is_drained);
  }

  void SetStep(int run, int64_t step) override {
    const std::lock_guard lock(mutex_);
    steps_[run % kRunSlots] = step;
  }

  bool Append(const Call& call, const Executor& executor) override {
    if (executor.is_gpu) throw std::runtime_error("a step that began on the CPU moved to a GPU");
    backlog_.AwaitReader();
    std::unique_lock lock(mutex_);
    if (!every_) return false;
    const size_t count = IsDue(call) && (!call.enabled || *call.enabled) ? call.tensors.size() : 0;
    const Target target = target_;
    lock.unlock();

    const std::unique_ptr<int64_t[]> records(new int64_t[(count + 1) * kRecordWidth]);
    if (count) cpu::Scan(call.tensors, target, records.get(), executor.pool);
    if (count && call.peaks) WritePeaks(call.tensors, records.get(), call.peaks);
    for (size_t i = 0; call.padding && i < count; ++i) {
      for (int field : {kSize, kZeros}) records[i * kRecordWidth + field] -= call.padding[i];
    }
    std::vector<int64_t> tags(count + call.ends_step);
    std::iota(tags.begin(), tags.end(), call.first_tag);
    int64_t* const end = records.get() + count * kRecordWidth;
    if (call.ends_step) {
      std::fill_n(end, kRecordWidth, 0);
      end[kLoss] = BitCast<int64_t>(Mean(call.loss));
      end[kLossScale] = BitCast<int64_t>(Mean(call.loss_scale));
      tags.back() = call.first_tag + call.tensors.size();
    }

    lock.lock();
    if (!every_) return count > 0;
    if (call.ends_step) end[kStep] = steps_[call.run % kRunSlots]++;
    backlog_.Add(records.get(), tags.data(), tags.size());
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

  int64_t Unread() override { return backlog_.Unread(); }
  Rows Take() override { return backlog_.Take(); }

  void Close() override {
    const std::lock_guard lock(mutex_);
    every_ = 0;
    backlog_.Close();
  }

  void Release() override { backlog_.Clear(); }

 private:
  bool IsDue(const Call& call) {
    return call.run == kNoRun || (steps_[call.run % kRunSlots] - call.follows_end) % every_ == 0;
  }

  std::mutex mutex_;
  Target target_ = {};
  int64_t every_ = 0;
  std::map<int, int64_t> steps_;
  Backlog backlog_;
};

}  // namespace

std::shared_ptr<Ring> NewHostRing() { return std::make_shared<HostRing>(); }

}  // namespace probe::ring
