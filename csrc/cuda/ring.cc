#include "cuda/ring.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <stdexcept>
#include <utility>

#include "cuda/module.h"
#include "cuda/pinned_rows.h"
#include "cuda/plan.h"

namespace probe::cuda {
namespace {

constexpr size_t kScratchWords = kMaxTensorsPerBatch * kRecordWidth;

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
  void Open(const Target& target, int64_t every, int64_t capacity, bool is_drained) override {
    const std::lock_guard lock(mutex_);
    target_ = target;
    every_ = every;
    capacity_ = capacity;
    is_drained_ = is_drained;
    rows_->backlog().Open(capacity, is_drained);
    // A CUDA graph replays its calls without the host, so they cannot be left to do this.
    if (state_) InContext([&] { Allocate(); });
  }

  void Start(int ordinal) override try {
    CUdevice device;
    CUcontext context;
    PROBE_CU(cuDeviceGet, &device, ordinal);
    PROBE_CU(cuDevicePrimaryCtxRetain, &context, device);  // for good, as the state lives in it
    started_in_ = context;
    StartedIn(context, [](const Module&) {});
  } catch (const std::exception& error) {
    Complain(error.what());
  }

  void SetStep(int run, int64_t step) override {
    const std::lock_guard lock(mutex_);
    first_steps_[run % kRunSlots] = step;
    if (has_rows_) InContext([&] { Upload(steps() + run % kRunSlots, &step, sizeof(step)); });
  }

  bool Append(const ring::Call& call, const ring::Executor& executor) override {
    rows_->backlog().AwaitReader();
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
        if (target_.IsScaled()) {
          const RoundBatch orders{target_.scaling,
                                  state_,
                                  nullptr,
                                  call.enabled,
                                  0,
                                  batch.append.run,
                                  call.follows_end,
                                  0,
                                  0,
                                  {}};
          LaunchRounding(module, stream, orders, call.tensors.data() + done, batch.tensor_count);
        }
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

  int64_t Unread() override { return rows_->Unread(); }
  ring::Rows Take() override { return rows_->Take(); }

  void Close() override {
    rows_->backlog().Close();
    const std::lock_guard lock(mutex_);
    every_ = 0;
    if (state_) InContext([&] { Upload(&state_->every, &every_, sizeof(every_)); });
  }

  void Release() override {
    const std::lock_guard lock(mutex_);
    if (!has_rows_ || every_) return;
    InContext([&] {
      has_rows_ = false;
      rows_->Free();
      PROBE_CU(cuMemFree, reinterpret_cast<CUdeviceptr>(std::exchange(scratch_, nullptr)));
    });
  }

 private:
  template <class Launches>
  void OnStream(const ring::Executor& executor, Launches launches) {
    if (!executor.is_gpu) throw std::runtime_error("a step that began on a GPU moved to the CPU");
    const auto stream = static_cast<CUstream>(executor.stream);
    // The default stream is that of whichever GPU is current, which need not be the tensors'.
    CUcontext context = stream ? nullptr : started_in_.load();
    if (!context) PROBE_CU(cuStreamGetCtx, stream, &context);
    StartedIn(context, [&](const Module& module) { launches(module, stream); });
  }

  template <class Action>
  void StartedIn(CUcontext context, Action action) {
    const std::lock_guard lock(mutex_);  // keeps a long list's launches together
    if (state_ && context != context_) throw std::runtime_error("a step moved to another GPU");
    context_ = context;
    InContext([&] {
      if (!state_) CreateState();
      action(ModuleIn(context));
    });
  }

  template <class Action>
  void InContext(Action action) {
    const ContextScope scope(context_);
    const RelaxedCaptureScope relaxed;
    action();
  }

  // The state is never freed: nothing tells us when the last CUDA graph that points to it is gone.
  void CreateState() {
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
    if (has_rows_) throw std::logic_error("the ring is already open");
    std::vector<int64_t> initial(kScratchWords);
    initial.insert(initial.end(), first_steps_.begin(), first_steps_.end());
    if (!scratch_) scratch_ = AllocateOnDevice<int64_t>(initial.size());
    Upload(scratch_, initial.data(), initial.size() * sizeof(int64_t));

    RingState state{target_, 0, scratch_, steps(), nullptr, nullptr, nullptr, 0, 0, 0};
    rows_->Allocate(capacity_, state);
    has_rows_ = true;
    // Launches may be under way, so their count of blocks is left alone. `every` goes last, so that
    // none finds the ring open and half described.
    Upload(state_, &state, offsetof(RingState, finished_blocks));
    Upload(&state_->every, &every_, sizeof(every_));
    if (is_drained_) rows_->KeepMoving();
  }

  int64_t* steps() const { return scratch_ + kScratchWords; }

  std::mutex mutex_;  // held while launching, which blocks when the GPU's queue is full
  Target target_ = {};
  int64_t every_ = 0, capacity_ = 0;
  std::vector<int64_t> first_steps_ = std::vector<int64_t>(kRunSlots);
  CUcontext context_ = nullptr;
  std::atomic<CUcontext> started_in_ = nullptr;
  RingState* state_ = nullptr;
  int64_t* scratch_ = nullptr;
  const std::shared_ptr<PinnedRows> rows_ = std::make_shared<PinnedRows>();
  bool has_rows_ = false, is_drained_ = false;
};

}  // namespace

std::shared_ptr<ring::Ring> NewRing() { return std::make_shared<GpuRing>(); }

}  // namespace probe::cuda
