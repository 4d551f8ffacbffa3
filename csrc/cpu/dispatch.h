// Choosing a kernel for this processor.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace probe::cpu {

struct InstructionSet {
  const char* name;
  Kernel kernel;
};

// Those that this processor can run, fastest first.
const std::vector<InstructionSet>& SupportedInstructionSets();

// The fastest, unless the environment variable PROBE_CPU names another that is supported.
const InstructionSet& ActiveInstructionSet();

}  // namespace probe::cpu
