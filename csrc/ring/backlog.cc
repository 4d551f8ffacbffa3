#include "ring/backlog.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>

namespace probe::ring {
namespace {

constexpr size_t kPieceRows = 1 << 14;
// The reader looks twenty times a second. With less slack, a fast loop would wait for each look.
constexpr int64_t kCapacitiesBeforeWaiting = 4;
// The reader is Python, and may itself be waiting for the step: for the GIL, say.
constexpr std::chrono::seconds kPatience{10};
// For steps that cannot be held back, such as those of a CUDA graph.
constexpr int64_t kMostRows = (int64_t{1} << 30) / (sizeof(int64_t) * (kRecordWidth + 1));

}  // namespace

void Backlog::Open(int64_t capacity, bool is_drained) {
  const std::lock_guard lock(mutex_);
  far_behind_ = kCapacitiesBeforeWaiting * capacity;
  most_ = is_drained ? std::max(kMostRows, 2 * far_behind_) : capacity;
  reader_process_ = is_drained ? getpid() : 0;
  is_reader_stuck_ = false;
}

void Backlog::Close() {
  const std::lock_guard lock(mutex_);
  reader_process_ = 0;
  taken_.notify_all();
}

void Backlog::AwaitReader() {
  std::unique_lock lock(mutex_);
  const auto may_go_on = [&] { return unread_ < far_behind_ || !reader_process_; };
  if (may_go_on() || is_reader_stuck_) return;
  if (getpid() != reader_process_) {  // a forked child has the ring, but not its reader
    reader_process_ = 0;
    most_ = far_behind_;
  }
  while (!may_go_on() && !is_reader_stuck_) {
    is_reader_stuck_ = taken_.wait_for(lock, kPatience) == std::cv_status::timeout;
  }
}

void Backlog::Add(const int64_t* rows, const int64_t* tags, size_t count) {
  if (count == 0) return;
  const std::lock_guard lock(mutex_);
  const bool loses_all = MakeRoom();
  if (pieces_.empty() || (reader_process_ && pieces_.back().tags.size() >= kPieceRows)) {
    // With room to spare, so that a steady run fills it without growing it.
    pieces_.push_back({{}, {}, loses_all});
    pieces_.back().rows.reserve(last_taken_ * 3 / 2);
  }
  Rows& piece = pieces_.back();
  piece.rows.insert(piece.rows.end(), rows, rows + count * kRecordWidth);
  piece.tags.insert(piece.tags.end(), tags, tags + count);
  unread_ += count;
}

void Backlog::Add(Rows rows) {
  if (rows.tags.empty() && !rows.lost_before) return;
  const std::lock_guard lock(mutex_);
  rows.lost_before |= MakeRoom();
  unread_ += rows.tags.size();
  pieces_.push_back(std::move(rows));
}

int64_t Backlog::Unread() {
  const std::lock_guard lock(mutex_);
  return unread_;
}

Rows Backlog::Take() {
  const std::lock_guard lock(mutex_);
  Rows taken = pieces_.empty() ? Rows{} : PopOldest();
  last_taken_ = taken.rows.size();
  is_reader_stuck_ = false;
  taken_.notify_all();
  return taken;
}

void Backlog::Clear() {
  const std::lock_guard lock(mutex_);
  while (!pieces_.empty()) PopOldest();
}

bool Backlog::MakeRoom() {
  while (unread_ >= most_ && !pieces_.empty()) {
    PopOldest();
    if (pieces_.empty()) return true;
    pieces_.front().lost_before = true;
  }
  return false;
}

Rows Backlog::PopOldest() {
  Rows oldest = std::move(pieces_.front());
  pieces_.pop_front();
  unread_ -= oldest.tags.size();
  return oldest;
}

}  // namespace probe::ring
