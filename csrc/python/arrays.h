#pragma once

#include <pybind11/numpy.h>

#include <vector>

namespace probe {

using Int64Array = pybind11::array_t<int64_t, pybind11::array::c_style>;
using ByteArray = pybind11::array_t<uint8_t, pybind11::array::c_style>;

// Hands the values to NumPy without a copy.
template <class T>
pybind11::array_t<T, pybind11::array::c_style> Adopt(std::vector<T>&& values) {
  auto* owned = new std::vector<T>(std::move(values));
  const pybind11::capsule owner(owned, [](void* v) { delete static_cast<std::vector<T>*>(v); });
  return pybind11::array_t<T, pybind11::array::c_style>(owned->size(), owned->data(), owner);
}

}  // namespace probe
