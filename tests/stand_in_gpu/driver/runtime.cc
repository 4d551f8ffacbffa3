// The CUDA runtime, in terms of the driver. Their error codes agree.
#include <cuda_runtime_api.h>
#include <fatbinary_section.h>

#include "state.h"

namespace stand_in {
namespace {

struct LaunchConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local LaunchConfiguration configuration;
auto& registered = *new std::map<const void*, CUfunc_st>;

cudaError_t AsRuntime(CUresult result) { return static_cast<cudaError_t>(result); }

// The runtime starts the driver, and picks the first device, when it is first used.
void EnsureContext() {
  if (!CurrentContext()) cudaSetDevice(0);
}

}  // namespace

extern "C" {

// What nvcc's generated code calls.

void** __cudaRegisterFatBinary(void* wrapper) { return static_cast<void**>(wrapper); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}

void __cudaRegisterFunction(const __fatBinC_Wrapper_t* wrapper, const char* host_function, char*,
                            const char* name) {
  const std::lock_guard lock(Mutex());
  registered[host_function] = {{nullptr, reinterpret_cast<const char*>(wrapper->data)}, name};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared = configuration.shared_bytes;
  return AsRuntime(Give(stream, configuration.stream));
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* host_function) {
  const std::lock_guard lock(Mutex());
  return AsRuntime(Give(function, &registered.at(host_function)));
}

cudaError_t cudaLaunchKernel(const void* host_function, dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t stream) {
  const std::lock_guard lock(Mutex());
  return AsRuntime(Enqueue(stream, Kernel(&registered.at(host_function), grid, block, arguments)));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 80;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return AsRuntime(Give(blocks, 1));
}

cudaError_t cudaRuntimeGetVersion(int* version) { return AsRuntime(Give(version, CUDA_VERSION)); }
cudaError_t cudaDriverGetVersion(int* version) { return AsRuntime(cuDriverGetVersion(version)); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "stand-in"; }
const char* cudaGetErrorName(cudaError_t) { return "stand-in"; }

cudaError_t cudaGetDeviceCount(int* count) {
  cuInit(0);
  return AsRuntime(cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int* device) {
  return AsRuntime(Give(device, CurrentContext() ? CurrentContext()->device : 0));
}

cudaError_t cudaSetDevice(int device) {
  const std::lock_guard lock(Mutex());
  cuInit(0);
  return AsRuntime(cuCtxSetCurrent(ContextOf(device)));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return AsRuntime(cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return AsRuntime(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  const std::lock_guard lock(Mutex());
#define ATTRIBUTE(name) DeviceAttribute(CU_DEVICE_ATTRIBUTE_##name)
  *p = {};
  p->totalGlobalMem = kDeviceBytes;
  p->major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR);
  p->multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT);
  p->warpSize = ATTRIBUTE(WARP_SIZE);
  p->maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK);
  p->maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR);
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = ATTRIBUTE(MAX_BLOCK_DIM_X);
  p->maxThreadsDim[2] = ATTRIBUTE(MAX_BLOCK_DIM_Z);
  p->maxGridSize[0] = ATTRIBUTE(MAX_GRID_DIM_X);
  p->maxGridSize[1] = p->maxGridSize[2] = ATTRIBUTE(MAX_GRID_DIM_Y);
  p->sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK);
  p->sharedMemPerMultiprocessor = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  p->regsPerBlock = p->regsPerMultiprocessor = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK);
  p->clockRate = ATTRIBUTE(CLOCK_RATE);
  p->memoryClockRate = ATTRIBUTE(MEMORY_CLOCK_RATE);
  p->memoryBusWidth = ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH);
  p->l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE);
#undef ATTRIBUTE
  return AsRuntime(cuDeviceGetName(p->name, sizeof(p->name), device));
}

cudaError_t cudaFree(void* pointer) {
  EnsureContext();
  return pointer ? AsRuntime(cuMemFree(reinterpret_cast<CUdeviceptr>(pointer))) : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  EnsureContext();
  return AsRuntime(cuCtxSynchronize());
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return AsRuntime(cuStreamSynchronize(stream));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  EnsureContext();
  const auto target = reinterpret_cast<CUdeviceptr>(to);
  const auto source = reinterpret_cast<CUdeviceptr>(from);
  if (kind == cudaMemcpyHostToDevice) {
    return AsRuntime(cuMemcpyHtoDAsync(target, from, bytes, stream));
  }
  if (kind == cudaMemcpyDeviceToHost) {
    return AsRuntime(cuMemcpyDtoHAsync(to, source, bytes, stream));
  }
  return AsRuntime(cuMemcpyDtoDAsync(target, source, bytes, stream));
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t bytes, cudaStream_t stream) {
  EnsureContext();
  return AsRuntime(cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(pointer), value, bytes, stream));
}

}  // extern "C"
}  // namespace stand_in
