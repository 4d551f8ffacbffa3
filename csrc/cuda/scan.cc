#include "cuda/scan.h"

#include <algorithm>
#include <exception>

#include "cuda/gather.h"
#include "cuda/module.h"
#include "cuda/plan.h"

namespace probe::cuda {

std::string Scan(const std::vector<Input>& inputs, const Target& target, const int64_t* enabled,
                 int64_t* records, void* stream_handle) try {
  if (inputs.empty()) return "";
  const std::vector<Batch> batches = PlanBatches(inputs, target, enabled, records);

  // The caller's thread may have no context, or another GPU's.
  const auto stream = static_cast<CUstream>(stream_handle);
  CUcontext context;
  PROBE_CU(cuStreamGetCtx, stream, &context);
  const ContextScope scope(context);
  const Module module = ModuleIn(context);

  const size_t words = inputs.size() * kRecordWidth * sizeof(int64_t) / sizeof(uint32_t);
  PROBE_CU(cuMemsetD32Async, reinterpret_cast<CUdeviceptr>(records), 0, words, stream);
  if (target.IsScaled()) {
    const RoundBatch orders{target.scaling, nullptr, records, enabled, 0, kNoRun, false, 0, 0, {}};
    LaunchRounding(module, stream, orders, inputs.data(), inputs.size());
  }
  for (const Batch& batch : batches) {
    const unsigned blocks = std::min(batch.tile_count, module.resident_blocks);
    if (blocks) Launch(module.scan, blocks, kThreads, stream, batch);
  }
  return "";
} catch (const std::exception& error) {
  return error.what();
}

void FindPeaks(const std::vector<Input>& inputs, double* peaks, void* stream_handle) {
  const auto stream = static_cast<CUstream>(stream_handle);
  CUcontext context;
  PROBE_CU(cuStreamGetCtx, stream, &context);
  const ContextScope scope(context);
  const Module module = ModuleIn(context);
  for (const Batch& batch : PlanBatches(inputs, kNoLimits, nullptr, nullptr, peaks)) {
    const unsigned blocks = std::clamp(batch.tile_count, 1u, module.resident_blocks);
    Launch(module.scan, blocks, kThreads, stream, batch);
  }
}

void LaunchNothing(void* stream_handle) try {
  const auto stream = static_cast<CUstream>(stream_handle);
  CUcontext context;
  PROBE_CU(cuStreamGetCtx, stream, &context);
  const ContextScope scope(context);
  Launch(ModuleIn(context).gather, 1, kGatherThreads, stream, Gather{});
} catch (const std::exception&) {
  // There is nobody to tell, and nothing was to be done.
}

}  // namespace probe::cuda
