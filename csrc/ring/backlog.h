// The rows that wait in ordinary memory for a ring's reader. Safe on any thread.
#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <deque>

#include "ring/ring.h"

namespace probe::ring {

class Backlog {
 public:
  // As Ring::Open says.
  void Open(int64_t capacity, bool is_drained);
  // Lets go the steps that wait. The rows stay.
  void Close();

  // Holds a step back while the reader is far behind, unless that reader seems to be stuck or gone.
  void AwaitReader();
  // Never waits. If there is no room, the oldest rows are lost.
  void Add(const int64_t* rows, const int64_t* tags, size_t count);
  void Add(Rows rows);

  int64_t Unread();
  // The oldest piece.
  Rows Take();
  void Clear();

 private:
  // Gives whether that lost every row.
  bool MakeRoom();
  Rows PopOldest();

  std::mutex mutex_;
  std::condition_variable taken_;
  // Pieces, so that growing copies little, and the reader is never handed all of a long backlog.
  std::deque<Rows> pieces_;
  int64_t unread_ = 0, far_behind_ = 0, most_ = 0;
  size_t last_taken_ = 0;
  pid_t reader_process_ = 0;  // 0 if there is no reader
  bool is_reader_stuck_ = false;
};

}  // namespace probe::ring
