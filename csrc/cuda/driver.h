// The CUDA driver, opened on first use, so that the libraries load on a machine without one.
// Everything here reports failure by throwing std::runtime_error with the cause and the remedy.
#pragma once

#include <cuda.h>

#include <string>

// clang-format off
#define PROBE_DRIVER_FUNCTIONS(X)                \
  X(cuCtxGetDevice)                              \
  X(cuCtxGetId)                                  \
  X(cuCtxPopCurrent)                             \
  X(cuCtxPushCurrent)                            \
  X(cuCtxSynchronize)                            \
  X(cuDeviceGet)                                 \
  X(cuDeviceGetAttribute)                        \
  X(cuDeviceGetName)                             \
  X(cuDevicePrimaryCtxRelease)                   \
  X(cuDevicePrimaryCtxRetain)                    \
  X(cuGetErrorName)                              \
  X(cuGetErrorString)                            \
  X(cuInit)                                      \
  X(cuLaunchKernel)                              \
  X(cuMemAlloc)                                  \
  X(cuMemFree)                                   \
  X(cuMemFreeHost)                               \
  X(cuMemHostAlloc)                              \
  X(cuMemcpyHtoDAsync)                           \
  X(cuMemcpyDtoH)                                \
  X(cuMemsetD32Async)                            \
  X(cuModuleGetFunction)                         \
  X(cuModuleLoadData)                            \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
  X(cuPointerGetAttributes)                      \
  X(cuStreamCreate)                              \
  X(cuStreamDestroy)                             \
  X(cuStreamGetCtx)                              \
  X(cuStreamSynchronize)                         \
  X(cuThreadExchangeStreamCaptureMode)
// clang-format on

// Calls a driver function and checks its result.
#define PROBE_CU(function, ...) \
  ::probe::cuda::Check(::probe::cuda::Driver::Get().function(__VA_ARGS__), #function)

namespace probe::cuda {

struct Driver {
  static const Driver& Get();

  int version;  // as CUDA_VERSION: 12040 is 12.4
#define PROBE_DECLARE(function) decltype(&::function) function;
  PROBE_DRIVER_FUNCTIONS(PROBE_DECLARE)
#undef PROBE_DECLARE
};

void Check(CUresult result, const char* function);

// "12.4" for 12040.
std::string VersionText(int version);

// The current context's GPU, as "NVIDIA H100 (sm_90)".
std::string DescribeDevice();

// Makes a context current on this thread for a while.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) { PROBE_CU(cuCtxPushCurrent, context); }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    // Cannot fail after a push, short of an earlier fault that the next checked call reports.
    CUcontext popped;
    Driver::Get().cuCtxPopCurrent(&popped);
  }
};

// Loading and allocating are no stream work, but under a strict capture mode they could void a
// graph being captured.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { PROBE_CU(cuThreadExchangeStreamCaptureMode, &mode_); }
  ~RelaxedCaptureScope() { Driver::Get().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace probe::cuda
