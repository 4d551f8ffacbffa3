// A libcuda.so.1 with two emulated GPUs, compiled against the real cuda.h.
//
// It is stricter than a GPU wherever that shows a mistake: work runs only when something waits for
// its stream, no stream waits for another, and new memory is full of rubbish.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "kernels.h"
#include "threads.h"

struct CUstream_st {
  CUcontext context;
  bool capturing = false;
  std::vector<std::function<void()>> queue;
};

struct CUctx_st {
  int device;
  std::vector<CUstream> streams{new CUstream_st{this}};  // the default stream first
};

struct CUfunc_st {
  CUcontext context;
  emulator::Kernel kernel;
};

namespace {

struct Allocation {
  size_t bytes;
  CUcontext context;
  bool pooled;
};

constexpr uint32_t kFatbinMagic = 0xba55ed50;

std::mutex mutex;
CUctx_st contexts[] = {{0}, {1}};
std::map<CUdeviceptr, Allocation> allocations;
std::map<std::string, int> calls, failures;
std::map<std::string, int> settings = {{"version", CUDA_VERSION}, {"multiprocessors", 3}};
bool initialised = false;
int captures = 0;
thread_local std::vector<CUcontext> context_stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUcontext Current() { return context_stack.empty() ? nullptr : context_stack.back(); }

CUstream Resolve(CUstream stream) {
  if (stream && stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD) return stream;
  return Current() ? Current()->streams[0] : nullptr;
}

CUresult Drain(CUstream stream) {
  if (stream->capturing) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  for (const auto& work : stream->queue) work();
  stream->queue.clear();
  return CUDA_SUCCESS;
}

CUdeviceptr Allocate(size_t bytes, CUcontext context, bool pooled) {
  // Exactly the size asked for, so that AddressSanitizer sees a read one byte past the end.
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes)) std::abort();
  std::memset(memory, 0xcd, bytes);
  allocations[reinterpret_cast<CUdeviceptr>(memory)] = {bytes, context, pooled};
  return reinterpret_cast<CUdeviceptr>(memory);
}

const Allocation* AllocationAt(CUdeviceptr address, size_t bytes = 1) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const auto& [start, allocation] = *--after;
  return address + bytes <= start + allocation.bytes ? &allocation : nullptr;
}

// What a call needs; each includes the ones before it.
enum Needs { kNothing, kInit, kContext, kNoCapture };

CUresult Admit(const char* function, Needs needs) {
  ++calls[function];
  if (const int failure = failures[function]) return static_cast<CUresult>(failure);
  if (needs >= kInit && !initialised) return CUDA_ERROR_NOT_INITIALIZED;
  if (needs >= kContext && !Current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (needs >= kNoCapture && captures && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return CUDA_SUCCESS;
}

template <class T, class Value>
CUresult Give(T* destination, Value value) {
  *destination = value;
  return CUDA_SUCCESS;
}

}  // namespace

#define ENTER(needs)                 \
  const std::lock_guard lock(mutex); \
  if (const CUresult refusal = Admit(__func__, needs)) return refusal

extern "C" {

CUresult cuDriverGetVersion(int* version) {
  ENTER(kNothing);
  return Give(version, settings["version"]);
}

CUresult cuInit(unsigned) {
  ENTER(kNothing);
  return Give(&initialised, true);
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  if (error == CUDA_ERROR_OUT_OF_MEMORY) return Give(name, "CUDA_ERROR_OUT_OF_MEMORY");
  if (error == CUDA_ERROR_NO_DEVICE) return Give(name, "CUDA_ERROR_NO_DEVICE");
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult, const char** text) { return Give(text, "emulated"); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER(kInit);
  return Give(device, ordinal);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  ENTER(kInit);
  std::snprintf(name, length, "Emulated GPU %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  ENTER(kInit);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return Give(value, 9);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return Give(value, 0);
  if (attribute != CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return CUDA_ERROR_INVALID_VALUE;
  return Give(value, settings["multiprocessors"]);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER(kInit);
  return Give(context, &contexts[device]);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  ENTER(kInit);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER(kInit);
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER(kContext);
  *context = Current();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER(kContext);
  return Give(device, Current()->device);
}

// A new "generation" stands for the contexts being destroyed and made again at the same addresses.
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  ENTER(kInit);
  return Give(id, 2 * settings["generation"] + context->device);
}

CUresult cuCtxSynchronize() {
  ENTER(kNoCapture);
  for (CUstream stream : Current()->streams) Drain(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  ENTER(kInit);
  return Resolve(stream) ? Give(context, Resolve(stream)->context) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER(kInit);
  return Resolve(stream) ? Drain(Resolve(stream)) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  ENTER(kInit);
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  ENTER(kNoCapture);
  return bytes ? Give(address, Allocate(bytes, Current(), false)) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER(kInit);
  if (!allocations.count(address)) return CUDA_ERROR_INVALID_VALUE;
  Drain(allocations[address].context->streams[0]);
  allocations.erase(address);
  std::free(reinterpret_cast<void*>(address));
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* destination, CUdeviceptr source, size_t bytes) {
  ENTER(kNoCapture);
  if (!AllocationAt(source, bytes)) return CUDA_ERROR_INVALID_VALUE;
  Drain(Resolve(nullptr));
  std::memcpy(destination, reinterpret_cast<void*>(source), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream) {
  ENTER(kContext);
  if (!AllocationAt(address, 4 * count)) return CUDA_ERROR_INVALID_VALUE;
  auto* words = reinterpret_cast<uint32_t*>(address);
  Resolve(stream)->queue.push_back([=] { std::fill_n(words, count, value); });
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  ENTER(kInit);
  const Allocation* found = AllocationAt(address);
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_CONTEXT) {
      Give(static_cast<CUcontext*>(values[i]), found && !found->pooled ? found->context : nullptr);
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      Give(static_cast<unsigned*>(values[i]), found ? unsigned{CU_MEMORYTYPE_DEVICE} : 0);
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      Give(static_cast<int*>(values[i]), found ? found->context->device : CU_DEVICE_INVALID);
    } else {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER(kNoCapture);
  if (*static_cast<const uint32_t*>(image) != kFatbinMagic) return CUDA_ERROR_INVALID_IMAGE;
  return Give(module, reinterpret_cast<CUmodule>(Current()));
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER(kNoCapture);
  const emulator::Kernel kernel = emulator::FindKernel(name);
  if (!kernel) return CUDA_ERROR_NOT_FOUND;
  return Give(function, new CUfunc_st{reinterpret_cast<CUcontext>(module), kernel});
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  ENTER(kContext);
  return Give(blocks, 1);
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  ENTER(kContext);
  if (function->context != Current() || Resolve(stream)->context != Current()) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  if (blocks == 0) return CUDA_ERROR_INVALID_VALUE;
  ++calls["launches on GPU " + std::to_string(Current()->device)];
  const auto order = static_cast<emulator::Order>(settings["order"]);
  Resolve(stream)->queue.push_back([=, kernel = function->kernel(arguments[0])] {
    emulator::RunGrid(blocks, threads, order, kernel);
  });
  return CUDA_SUCCESS;
}

// The tests' controls. They are called from one thread, while no scan is under way.

void EmulatorSet(const char* name, int value) { settings[name] = value; }
void EmulatorFail(const char* function, int error) { failures[function] = error; }
int EmulatorCalls(const char* function) { return calls[function]; }
int EmulatorAllocations() { return allocations.size(); }

CUdeviceptr EmulatorAllocate(size_t bytes, int device, bool pooled) {
  initialised = true;  // as the library that made the array would have
  return Allocate(bytes, &contexts[device], pooled);
}

CUstream EmulatorNewStream(int device) {
  return contexts[device].streams.emplace_back(new CUstream_st{&contexts[device]});
}

void EmulatorCopyLater(void* destination, const void* source, size_t bytes, CUstream stream) {
  stream->queue.push_back([=] { std::memcpy(destination, source, bytes); });
}

void EmulatorCapture(CUstream stream, bool capturing) {
  stream->capturing = capturing;
  captures += capturing ? 1 : -1;
}

// Runs what is queued and keeps it, as a graph's replay does.
void EmulatorReplay(CUstream stream) {
  for (const auto& work : stream->queue) work();
}

}  // extern "C"
