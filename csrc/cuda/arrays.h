// probe.scan's way in: other libraries' arrays, of any strides, with the records brought back.
// Needs no CUDA header. Failures are thrown as std::runtime_error.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/scaled.h"
#include "cuda/gather.h"

namespace probe::cuda {

struct Array {
  std::string label;  // for errors
  const char* data;
  DType dtype;
  std::vector<Axis> axes;
  std::optional<void*> stream;  // where it is being produced; if unknown, any stream
};

// Waits for each array's producer, scans it on its own GPU, and fills `records` in host memory.
void ScanArrays(const std::vector<Array>& arrays, const Target& target, int64_t* records);

// Scans a few known values on the first GPU, and describes that GPU and its driver.
std::string SelfTest();

}  // namespace probe::cuda
