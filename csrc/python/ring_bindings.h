#pragma once

#include <pybind11/pybind11.h>

namespace probe {

// Adds the classes Ring and Site, and `record` for tensors in host memory.
void BindRing(pybind11::module_& module);

}  // namespace probe
