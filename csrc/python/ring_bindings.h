#pragma once

#include <pybind11/pybind11.h>

namespace probe {

// Adds the classes Ring and Site.
void BindRing(pybind11::module_& module);

}  // namespace probe
