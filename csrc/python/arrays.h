#pragma once

#include <pybind11/numpy.h>

#include <vector>

namespace probe {

using Int64Array = pybind11::array_t<int64_t, pybind11::array::c_style>;

// Hands the values to NumPy without a copy.
inline Int64Array Adopt(std::vector<int64_t>&& values) {
  auto* owned = new std::vector<int64_t>(std::move(values));
  const pybind11::capsule owner(owned,
                                [](void* v) { delete static_cast<std::vector<int64_t>*>(v); });
  return Int64Array(owned->size(), owned->data(), owner);
}

}  // namespace probe
