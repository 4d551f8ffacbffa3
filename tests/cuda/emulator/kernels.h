#pragma once

#include <functional>
#include <string>

namespace emulator {

// Copies a launch's argument, as the driver does, and gives what each thread is to run.
using Kernel = std::function<void()> (*)(const void* argument);

Kernel FindKernel(const std::string& name);

}  // namespace emulator
