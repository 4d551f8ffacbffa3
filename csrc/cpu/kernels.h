// The single-threaded kernels, one for each instruction set.
#pragma once

#include "core/record.h"

namespace probe::cpu {

// Adds the input, which need not be aligned, to `record`.
using Kernel = void (*)(const Input& input, const Thresholds& thresholds, int64_t* record);

void ScanPortable(const Input& input, const Thresholds& thresholds, int64_t* record);
void ScanAvx2(const Input& input, const Thresholds& thresholds, int64_t* record);
void ScanAvx512(const Input& input, const Thresholds& thresholds, int64_t* record);

}  // namespace probe::cpu
