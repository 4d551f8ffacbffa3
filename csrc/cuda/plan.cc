#include "cuda/plan.h"

#include <stdexcept>
#include <string>

namespace probe::cuda {
namespace {

int64_t BytesOf(const Input& input, size_t index) {
  const int width = BytesPerValue(input.dtype);
  if (input.size < 0 || input.size > int64_t{kMaxTilesPerBatch} * kTileBytes / width) {
    throw std::length_error("tensor " + std::to_string(index) + " has an impossible size, " +
                            std::to_string(input.size));
  }
  return input.size * width;
}

}  // namespace

std::vector<Batch> PlanBatches(const std::vector<Input>& inputs, const Limits& limits,
                               const int64_t* enabled, int64_t* records, double* peaks) {
  std::vector<Batch> batches;
  for (size_t next = 0; next < inputs.size() || batches.empty();) {
    int64_t* own = records ? records + next * kRecordWidth : nullptr;
    Batch batch{limits, enabled, own, {}, peaks, next > 0, 0, 0, {}};
    for (; next < inputs.size() && batch.tensor_count < kMaxTensorsPerBatch; ++next) {
      const Input& input = inputs[next];
      const int64_t bytes = BytesOf(input, next);
      const int64_t tiles = (bytes + kTileBytes - 1) / kTileBytes;
      if (tiles > kMaxTilesPerBatch - batch.tile_count) break;
      batch.tensors[batch.tensor_count++] = {static_cast<const char*>(input.data), batch.tile_count,
                                             static_cast<uint16_t>(tiles * kTileBytes - bytes),
                                             static_cast<uint16_t>(input.dtype)};
      batch.tile_count += static_cast<uint32_t>(tiles);
    }
    batch.tensors[batch.tensor_count].first_tile = batch.tile_count;
    batches.push_back(batch);
  }
  return batches;
}

std::vector<RoundBatch> PlanRounding(const RoundBatch& orders, const Input* inputs, int count) {
  std::vector<RoundBatch> batches;
  for (int next = 0; next < count;) {
    RoundBatch batch = orders;
    batch.first_record = next;
    for (; next < count && batch.tensor_count < kMaxTensorsPerRound; ++next) {
      const int64_t blocks = Blocks(inputs[next], orders.scaling).count();
      const int64_t tiles = (blocks + kRoundThreads - 1) / kRoundThreads;
      if (tiles > kMaxTilesPerBatch - batch.tile_count) {
        if (batch.tile_count) break;
        throw std::length_error("tensor " + std::to_string(next) + " has too many blocks");
      }
      batch.tensors[batch.tensor_count++] = {inputs[next], batch.tile_count};
      batch.tile_count += static_cast<uint32_t>(tiles);
    }
    batch.tensors[batch.tensor_count].first_tile = batch.tile_count;
    if (batch.tile_count) batches.push_back(batch);
  }
  return batches;
}

}  // namespace probe::cuda
