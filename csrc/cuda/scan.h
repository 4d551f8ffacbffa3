// Scanning tensors in GPU memory. Needs no CUDA header.
#pragma once

#include <string>
#include <vector>

#include "core/scaled.h"

namespace probe::cuda {

// Queues work on `stream` that overwrites `records` (inputs.size() x kRecordWidth), and returns
// without waiting for it. If `enabled` is not null and holds 0 when the work runs, no input is read
// and the records are unspecified. All pointers are device pointers.
// Returns an empty string, or what went wrong.
std::string Scan(const std::vector<Input>& inputs, const Target& target, const int64_t* enabled,
                 int64_t* records, void* stream);

// Queues a kernel that does nothing, if it can.
void LaunchNothing(void* stream);

// As core/peaks.h says, with no records. Throws if the driver refuses.
void FindPeaks(const std::vector<Input>& inputs, double* peaks, void* stream);

}  // namespace probe::cuda
