// Tensors that Python gives by address, so that no framework need be linked.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "core/record.h"

namespace probe {

using Triples = std::vector<std::tuple<uintptr_t, int64_t, int>>;  // address, size and dtype

template <class T>
T* At(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline DType DTypeOf(int code) {
  if (code < 0 || code >= kDTypes) throw pybind11::value_error("no dtype " + std::to_string(code));
  return static_cast<DType>(code);
}

inline std::vector<Input> InputsOf(const Triples& tensors) {
  std::vector<Input> inputs;
  inputs.reserve(tensors.size());
  for (const auto& [address, size, dtype] : tensors) {
    inputs.push_back({At<const void>(address), size, DTypeOf(dtype)});
  }
  return inputs;
}

}  // namespace probe
