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

// What a reader knows of a segment before it unpacks it.
struct SegmentBounds {
  int version;             // of the run format
  int64_t first_position;  // of the chunk's first step
  int64_t end_position;    // past its last
  int64_t infinity;        // its magnitude, in the series' dtype
};

// One series' records, with an entry for each step; zero where a step has none.
struct Columns {
  explicit Columns(int64_t steps)
      : steps(steps),
        fields((kRecordWidth - kBins) * steps),
        present(steps),
        first_bin(steps),
        bins(steps) {}

  int64_t& at(int field, int64_t position) { return fields[(field - kBins) * steps + position]; }

  int64_t steps;
  std::vector<int64_t> fields;  // those past the histogram, each for all steps
  // Most of a histogram is empty, so only `bins` counts are kept, from `first_bin` on.
  std::vector<uint8_t> present, first_bin, bins;
  std::vector<int64_t> counts;
};

// Adds the segment's records, which must follow those already there. Returns false if it is
// malformed, or holds a record that no scan could have given.
bool Unpack(std::string_view segment, const SegmentBounds& bounds, Columns& columns);

// Adds `bins` counts to a whole histogram, from `first_bin` on. The end bins take all beyond them.
void AddCounts(const int64_t* counts, int64_t first_bin, int bins, int64_t* histogram);

}  // namespace probe::storage
