#include "cuda/pinned_rows.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

#include "cuda/driver.h"

namespace probe::cuda {
namespace {

constexpr int64_t kLongestAppend = kMaxTensorsPerBatch + 1;
constexpr int64_t kSmallestCapacity = 512;
static_assert(2 * kLongestAppend <= kSmallestCapacity);
constexpr size_t kHeaderWords = 16;  // keeps the count of rows on a cache line of its own

// To lap the smallest ring of a recording between two looks would take 6 million rows a second.
constexpr std::chrono::milliseconds kBetweenLooks{2};
constexpr int kMovedAtOneIn = 4;  // of the capacity

// The driver unmaps pinned memory as the process exits.
std::atomic<bool> is_exiting = false;

}  // namespace

void PinnedRows::Allocate(int64_t wanted, RingState& state) {
  int64_t capacity = kSmallestCapacity;
  while (capacity < wanted) capacity *= 2;
  void* memory;
  const size_t bytes = (kHeaderWords + capacity * (1 + kRecordWidth)) * sizeof(int64_t);
  PROBE_CU(cuMemHostAlloc, &memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);

  const std::lock_guard lock(mutex_);
  memory_ = static_cast<int64_t*>(memory);  // one address on both sides
  *memory_ = read_ = state.written = 0;
  state.published = memory_;
  state.tags = memory_ + kHeaderWords;
  state.rows = state.tags + capacity;
  state.capacity = capacity_ = capacity;
}

void PinnedRows::Free() {
  std::unique_lock lock(mutex_);
  int64_t* memory = std::exchange(memory_, nullptr);
  ++generation_;
  backlog_.Clear();
  lock.unlock();
  PROBE_CU(cuMemFreeHost, memory);
}

void PinnedRows::KeepMoving() {
  [[maybe_unused]] static const int once = std::atexit([] { is_exiting = true; });
  const std::lock_guard lock(mutex_);
  // Detached, because a forked child would have nothing to join.
  std::thread([weak = weak_from_this(), generation = generation_] {
    for (;; std::this_thread::sleep_for(kBetweenLooks)) {
      const std::shared_ptr<PinnedRows> rows = weak.lock();
      if (!rows || is_exiting || !rows->MoveIfFilling(generation)) return;
    }
  }).detach();
}

// A forked child has neither the pinned memory nor, if the mover held it, the lock.
int64_t PinnedRows::Unread() {
  if (getpid() != process_) return 0;
  const std::lock_guard lock(mutex_);
  return backlog_.Unread() + (memory_ ? Published() - read_ : 0);
}

ring::Rows PinnedRows::Take() {
  if (getpid() != process_) return {};
  const std::lock_guard lock(mutex_);
  if (memory_ && backlog_.Unread() == 0) Move();
  return backlog_.Take();
}

// Gives whether the rows of this generation are still there.
bool PinnedRows::MoveIfFilling(int generation) {
  const std::lock_guard lock(mutex_);
  if (generation != generation_) return false;
  try {
    if (Published() - read_ >= capacity_ / kMovedAtOneIn) Move();
  } catch (const std::bad_alloc&) {
    // The rows stay where they are, and the reader is told if they are lapped.
  }
  return true;
}

void PinnedRows::Move() {
  ring::Rows taken;
  const int64_t end = Published(), first = std::max(read_, OldestIntact());
  const int64_t *tags = memory_ + kHeaderWords, *rows = tags + capacity_;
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
  taken.lost_before = first + spoilt > read_;
  backlog_.Add(std::move(taken));
  read_ = end;
}

int64_t PinnedRows::Published() const { return __atomic_load_n(memory_, __ATOMIC_ACQUIRE); }
int64_t PinnedRows::OldestIntact() const { return Published() + kLongestAppend - capacity_; }

}  // namespace probe::cuda
