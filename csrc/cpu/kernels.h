// The single-threaded kernels, one for each instruction set.
#pragma once

#include "core/scaled.h"

namespace probe::cpu {

// The input's blocks from `first` to `last`, with what its plain scan found.
struct RoundingTask {
  Input input;
  Scaling scaling;
  double largest;
  bool is_finite;
  int64_t first, last;
};

// Inputs need not be aligned.
struct Kernel {
  // Adds the input to `record`.
  void (*scan)(const Input& input, const Thresholds& thresholds, int64_t* record);
  Rounded (*round)(const RoundingTask& task);
};

void ScanPortable(const Input& input, const Thresholds& thresholds, int64_t* record);
void ScanAvx2(const Input& input, const Thresholds& thresholds, int64_t* record);
void ScanAvx512(const Input& input, const Thresholds& thresholds, int64_t* record);

Rounded RoundPortable(const RoundingTask& task);
Rounded RoundAvx2(const RoundingTask& task);
Rounded RoundAvx512(const RoundingTask& task);

}  // namespace probe::cpu
