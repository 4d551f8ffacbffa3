#include "cuda/module.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>

#include "cuda/fatbin.h"
#include "cuda/plan.h"

namespace probe::cuda {
namespace {

CUmodule LoadFatbin() {
  CUmodule module;
  const CUresult result = Driver::Get().cuModuleLoadData(&module, Fatbin());
  if (result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
    throw std::runtime_error("there is no kernel for " + DescribeDevice() +
                             ". Fix, for sm_60 and newer: " + RebuildAdvice("nvrtc"));
  }
  if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
    throw std::runtime_error("the driver is too old to compile the kernels for " +
                             DescribeDevice() + ". Fix: update it to one for CUDA " +
                             VersionText(kFatbinCudaVersion));
  }
  Check(result, "cuModuleLoadData");
  return module;
}

Module Load() {
  const CUmodule loaded = LoadFatbin();
  Module module;
  PROBE_CU(cuModuleGetFunction, &module.scan, loaded, "probe_scan");
  PROBE_CU(cuModuleGetFunction, &module.largest, loaded, "probe_largest");
  PROBE_CU(cuModuleGetFunction, &module.round, loaded, "probe_round");
  PROBE_CU(cuModuleGetFunction, &module.keep, loaded, "probe_keep");
  PROBE_CU(cuModuleGetFunction, &module.gather, loaded, "probe_gather");

  CUdevice device;
  int multiprocessors, blocks_on_each;
  PROBE_CU(cuCtxGetDevice, &device);
  PROBE_CU(cuDeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
           device);
  PROBE_CU(cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks_on_each, module.scan, kThreads, 0);
  module.resident_blocks = std::min(multiprocessors * std::max(blocks_on_each, 1), kPeakSlots);
  return module;
}

}  // namespace

Module ModuleIn(CUcontext context) {
  RelaxedCaptureScope relaxed;
  // A destroyed context's handle can come back, but its id cannot.
  unsigned long long id;
  PROBE_CU(cuCtxGetId, context, &id);

  // Never destroyed: a framework's threads can still be launching while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& modules = *new std::map<unsigned long long, Module>;
  const std::lock_guard lock(mutex);
  auto found = modules.find(id);
  if (found == modules.end()) found = modules.emplace(id, Load()).first;
  return found->second;
}

void LaunchRounding(const Module& module, CUstream stream, const RoundBatch& orders,
                    const Input* inputs, int count) {
  const auto launch = [&](CUfunction kernel, const RoundBatch& planned) {
    // Several waves, so that it matters little how many blocks a multiprocessor holds.
    for (const RoundBatch& batch : PlanRounding(planned, inputs, count)) {
      const unsigned blocks = std::min(batch.tile_count, 4 * module.resident_blocks);
      Launch(kernel, blocks, kRoundThreads, stream, batch);
    }
  };
  if (orders.scaling.NeedsTensorLargest()) {
    RoundBatch rowless = orders;
    rowless.scaling = ForFindingLargest();
    launch(module.largest, rowless);
  }
  launch(module.round, orders);
}

}  // namespace probe::cuda
