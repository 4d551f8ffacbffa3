// Scanning a list of tensors in host memory, on several threads.
#pragma once

#include "cpu/dispatch.h"
#include "cpu/sharing.h"

namespace probe::cpu {

// Overwrites `records` (inputs.size() x kRecordWidth).
void Scan(const std::vector<Input>& inputs, const Target& target, int64_t* records,
          const Pool& pool, Kernel kernel = ActiveInstructionSet().kernel);

}  // namespace probe::cpu
