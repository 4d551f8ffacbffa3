// The compressed form of one series' records. docs/run-format.md specifies it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/record.h"

namespace probe::storage {

// Gathers records into one segment for each series.
class Packer {
 public:
  // Adds the step at `position` in the chunk. Records of one series are merged.
  void AddStep(int64_t position, const int64_t* records, const int64_t* series_numbers,
               int64_t count);

  // The segments so far, indexed by series. The packer starts afresh.
  std::vector<std::string> Take();

 private:
  struct Series {
    std::string segment;
    int64_t last_position = 0;
    const int64_t* record = nullptr;  // of the step being added
    std::vector<int64_t> merged;
  };
  std::vector<Series> series_;
};

// Appends the segment's records, and their positions plus `first_position`.
// Returns false if the segment is malformed. `version` is the run format's.
bool Unpack(std::string_view segment, int version, int64_t first_position,
            std::vector<int64_t>& positions, std::vector<int64_t>& records);

}  // namespace probe::storage
