// Finding the peak of some tensors (core/peaks.h) where no ring's scan has.
#pragma once

#include "core/peaks.h"
#include "ring/ring.h"

namespace probe::ring {

// Throws if the GPU refuses the launch.
void FindPeaks(const std::vector<Input>& tensors, double* peaks, const Executor& executor);

// From the tensors' records, on the host.
void WritePeaks(const std::vector<Input>& tensors, const int64_t* records, double* peaks);

}  // namespace probe::ring
