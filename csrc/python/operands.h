// Tensors that Python gives by address, so that no framework need be linked, and its targets.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <vector>

#include "core/scaled.h"

namespace probe {

// Each is an address, a size and a dtype, and perhaps the length of the last axis.
using Operands = std::vector<std::vector<int64_t>>;
// What probe._core.formats.limits gives.
using TargetWords = std::vector<int64_t>;

template <class T>
T* At(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline DType DTypeOf(int code) {
  if (code < 0 || code >= kDTypes) throw pybind11::value_error("no dtype " + std::to_string(code));
  return static_cast<DType>(code);
}

inline std::vector<Input> InputsOf(const Operands& tensors) {
  std::vector<Input> inputs;
  inputs.reserve(tensors.size());
  for (const auto& words : tensors) {
    const uint32_t row = words.size() > 3 ? RowOf(words[3]) : 0;
    inputs.push_back({At<const void>(words.at(0)), words.at(1), DTypeOf(words.at(2)), row});
  }
  return inputs;
}

inline Target TargetOf(const TargetWords& words) {
  size_t at = 0;
  const auto next = [&] { return static_cast<uint64_t>(words.at(at++)); };
  const auto next_int = [&] { return static_cast<int>(next()); };
  Target target;
  for (Thresholds& thresholds : target.by_dtype) thresholds = {next(), next(), next()};
  if (at == words.size()) return target;
  const auto next_format = [&] {
    return SmallFloat{next_int(), next_int(), BitCast<double>(next())};
  };
  target.scaling = {static_cast<ScaleRule>(next()), next_int(), next_format(), next_format()};
  if (target.scaling.block != kLargestBlock &&
      (target.scaling.block != 16 || target.scaling.rule == ScaleRule::kTensorLargest)) {
    throw pybind11::value_error("the kernels have no blocks of that size");
  }
  return target;
}

}  // namespace probe
