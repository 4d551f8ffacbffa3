// The rows lie in pinned host memory, where the kernel writes them itself (append_block.cuh). So a
// step makes no copy and no wait, and reading the rows takes no call to the driver.
#include "cuda/ring.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <stdexcept>
#include <utility>

#include "cuda/module.h"
#include "cuda/plan.h"

namespace probe::cuda {
namespace {

constexpr int64_t kLongestAppend = kMaxTensorsPerBatch + 1;
constexpr size_t kScratchWords = kMaxTensorsPerBatch * kRecordWidth;
constexpr size_t kHeaderWords = 16;  // keeps the count of rows on a cache line of its own

// Copies on a stream of its own, because a step's stream may be busy or being captured.
void Upload(const void* destination, const void* source, size_t bytes) {
  CUstream stream;
  PROBE_CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  const std::shared_ptr<CUstream_st> owner(stream, Driver::Get().cuStreamDestroy);
  PROBE_CU(cuMemcpyHtoDAsync, reinterpret_cast<CUdeviceptr>(destination), source, bytes, stream);
  PROBE_CU(cuStreamSynchronize, stream);
}

template <class T>
T* AllocateOnDevice(size_t count) {
  CUdeviceptr address;
  PROBE_CU(cuMemAlloc, &address, count * sizeof(T));
  return reinterpret_cast<T*>(address);
}

class GpuRing : public ring::Ring {
 public:
  void Open(const Limits& limits, int64_t every, int64_t capacity) override {
    const std::lock_guard lock(mutex_);
    limits_ = limits;
    every_ = every;
    for (capacity_ = 2 * 256; capacity_ < capacity;) capacity_ *= 2;
    static_assert(kLongestAppend <= 256);
    // A CUDA graph replays its calls without the host, so they cannot be left to do this.
    if (state_) InContext([&] { Allocate(); });
  }

  void SetStep(int run, int64_t step) override {
    const std::lock_guard lock(mutex_);
    first_steps_[run % kRunSlots] = step;
    if (pinned_) InContext([&] { Upload(steps() + run % kRunSlots, &step, sizeof(step)); });
  }

  bool Append(const ring::Call& call, const ring::Executor& executor) override {
    std::vector<Batch> batches =
        PlanBatches(call.tensors, kNoLimits, call.enabled, nullptr, call.peaks);
    OnStream(executor, [&](const Module& module, CUstream stream) {
      int done = 0;
      for (Batch& batch : batches) {
        batch.append = {state_,
                        call.padding ? call.padding + done : nullptr,
                        call.loss,
                        call.loss_scale,
                        call.first_tag + done,
                        call.run == kNoRun ? kNoRun : call.run % kRunSlots,
                        call.ends_step && &batch == &batches.back(),
                        call.follows_end};
        const unsigned blocks = std::clamp(batch.tile_count, 1u, module.resident_blocks);
        Launch(module.scan, blocks, kThreads, stream, batch);
        done += batch.tensor_count;
      }
    });
    return true;
  }

  void Keep(const ring::Call& call, Keeping what, float* kept,
            const ring::Executor& executor) override {
    const std::vector<Batch> batches = PlanBatches(call.tensors, {}, nullptr, nullptr);
    OnStream(executor, [&](const Module& module, CUstream stream) {
      for (const Batch& batch : batches) {
        KeepBatch part{
            state_, kept, what, call.run % kRunSlots, call.follows_end, batch.tensor_count, {}};
        std::copy_n(batch.tensors, batch.tensor_count + 1, part.tensors);
        if (batch.tile_count) Launch(module.keep, batch.tile_count, kThreads, stream, part);
        kept += int64_t{batch.tile_count} * kKeptBlockValues;
      }
    });
  }

  int64_t Unread() override {
    const std::lock_guard lock(rows_mutex_);
    return pinned_ ? Published() - read_ : 0;
  }

  ring::Rows Take() override {
    const std::lock_guard lock(rows_mutex_);
    ring::Rows taken;
    if (!pinned_) return taken;
    const int64_t end = Published(), first = std::max(read_, OldestIntact());
    const int64_t *tags = pinned_ + kHeaderWords, *rows = tags + capacity_;
    taken.rows.reserve(std::max<int64_t>(end - first, 0) * kRecordWidth);
    for (int64_t at = first; at < end; ++at) {
      const int64_t* row = rows + at % capacity_ * kRecordWidth;
      taken.rows.insert(taken.rows.end(), row, row + kRecordWidth);
      taken.tags.push_back(tags[at % capacity_]);
    }
    // Steps may have lapped these rows while they were being copied.
    std::atomic_thread_fence(std::memory_order_acquire);
    const int64_t spoilt = std::clamp<int64_t>(OldestIntact() - first, 0, taken.tags.size());
    taken.rows.erase(taken.rows.begin(), taken.rows.begin() + spoilt * kRecordWidth);
    taken.tags.erase(taken.tags.begin(), taken.tags.begin() + spoilt);
    taken.lost_before = first + spoilt > std::exchange(read_, end);
    return taken;
  }

  void Close() override {
    const std::lock_guard lock(mutex_);
    every_ = 0;
    if (state_) InContext([&] { Upload(&state_->every, &every_, sizeof(every_)); });
  }

  void Release() override {
    const std::scoped_lock lock(mutex_, rows_mutex_);
    if (!pinned_ || every_) return;
    InContext([&] {
      PROBE_CU(cuMemFreeHost, std::exchange(pinned_, nullptr));
      PROBE_CU(cuMemFree, reinterpret_cast<CUdeviceptr>(std::exchange(scratch_, nullptr)));
    });
  }

 private:
  template <class Launches>
  void OnStream(const ring::Executor& executor, Launches launches) {
    if (!executor.is_gpu) throw std::runtime_error("a step that began on a GPU moved to the CPU");
    const auto stream = static_cast<CUstream>(executor.stream);
    CUcontext context;
    PROBE_CU(cuStreamGetCtx, stream, &context);

    const std::lock_guard lock(mutex_);  // keeps a long list's launches together
    if (state_ && context != context_) throw std::runtime_error("a step moved to another GPU");
    context_ = context;
    InContext([&] {
      if (!state_) Start();
      launches(ModuleIn(context), stream);
    });
  }

  template <class Action>
  void InContext(Action action) {
    const ContextScope scope(context_);
    const RelaxedCaptureScope relaxed;
    action();
  }

  // The state is never freed: nothing tells us when the last CUDA graph that points to it is gone.
  void Start() {
    const RingState closed = {};
    RingState* state = AllocateOnDevice<RingState>(1);
    Upload(state, &closed, sizeof(closed));
    state_ = state;
    try {
      if (every_) Allocate();
    } catch (const std::exception& error) {
      Complain(error.what());  // the call still launches, so that a later Open can mend it
    }
  }

  void Allocate() {
    if (pinned_) throw std::logic_error("the ring is already open");
    std::vector<int64_t> initial(kScratchWords);
    initial.insert(initial.end(), first_steps_.begin(), first_steps_.end());
    if (!scratch_) scratch_ = AllocateOnDevice<int64_t>(initial.size());
    Upload(scratch_, initial.data(), initial.size() * sizeof(int64_t));

    void* pinned;
    const size_t bytes = (kHeaderWords + capacity_ * (1 + kRecordWidth)) * sizeof(int64_t);
    PROBE_CU(cuMemHostAlloc, &pinned, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    {
      const std::lock_guard lock(rows_mutex_);
      pinned_ = static_cast<int64_t*>(pinned);
      *pinned_ = read_ = 0;
    }
    int64_t *published = pinned_, *tags = published + kHeaderWords;  // one address on both sides
    // `every` goes last, so that no kernel finds the ring open and half described.
    const RingState state{limits_,          0,         scratch_, steps(), published, tags,
                          tags + capacity_, capacity_, 0,        0};
    Upload(state_, &state, sizeof(state));
    Upload(&state_->every, &every_, sizeof(every_));
  }

  int64_t* steps() const { return scratch_ + kScratchWords; }
  int64_t Published() const { return __atomic_load_n(pinned_, __ATOMIC_ACQUIRE); }
  int64_t OldestIntact() const { return Published() + kLongestAppend - capacity_; }

  std::mutex mutex_;  // held while launching, which blocks when the GPU's queue is full
  Limits limits_ = {};
  int64_t every_ = 0, capacity_ = 0;
  std::vector<int64_t> first_steps_ = std::vector<int64_t>(kRunSlots);
  CUcontext context_ = nullptr;
  RingState* state_ = nullptr;
  int64_t* scratch_ = nullptr;

  std::mutex rows_mutex_;  // the reader's, so that it never waits for a launch
  int64_t* pinned_ = nullptr;
  int64_t read_ = 0;
};

}  // namespace

std::shared_ptr<ring::Ring> NewRing() { return std::make_shared<GpuRing>(); }

}  // namespace probe::cuda
