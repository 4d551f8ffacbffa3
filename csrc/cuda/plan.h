// Splitting a list of tensors over launches.
#pragma once

#include <vector>

#include "cuda/batch.h"

namespace probe::cuda {

// One batch for each launch.
// Throws std::length_error for a size that no GPU could hold.
std::vector<Batch> PlanBatches(const std::vector<Input>& inputs, const Limits& limits,
                               const int64_t* enabled, int64_t* records, double* peaks = nullptr);

// The same for rounding, with copies of `orders`. No batch is empty.
std::vector<RoundBatch> PlanRounding(const RoundBatch& orders, const Input* inputs, int count);

}  // namespace probe::cuda
