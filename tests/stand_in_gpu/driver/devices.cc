// The devices, which describe themselves as small A100s, and their contexts.
#include <cstdio>

#include "state.h"

namespace stand_in {
namespace {

thread_local std::vector<CUcontext> context_stack;

}  // namespace

CUcontext CurrentContext() { return context_stack.empty() ? nullptr : context_stack.back(); }

CUcontext ContextOf(int device) {
  static auto& contexts = *new std::map<int, CUcontext>;
  if (!contexts[device]) contexts[device] = new CUctx_st{device};
  return contexts[device];
}

int DeviceAttribute(CUdevice_attribute attribute) {
  static auto& values = *new std::map<CUdevice_attribute, int>{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8},
      {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
      {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 2147483647},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 65536},
      {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 65536},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 49152},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 166912},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 167936},
      {CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK, 1024},
      {CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, 65536},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 40 << 20},
      {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1410000},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 1593000},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
      {CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT, 3},
      {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1},
      {CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS, 1},
      {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
  };
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return Setting("multiprocessors");
  return values[attribute];
}

extern "C" {

CUresult cuDeviceGetCount(int* count) {
  ENTER(kInit);
  return Give(count, Setting("gpus"));
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER(kInit);
  return ordinal < Setting("gpus") ? Give(device, ordinal) : CUDA_ERROR_INVALID_DEVICE;
}

// XLA splits a program only over devices of one name.
CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  ENTER(kInit);
  std::snprintf(name, length, "Stand-in GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int length, CUdevice device) {
  ENTER(kInit);
  std::snprintf(id, length, "0000:%02x:00.0", device + 1);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  ENTER(kInit);
  return Give(value, DeviceAttribute(attribute));
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return Give(bytes, kDeviceBytes); }
CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) { return Give(can, 1); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return Give(active, 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER(kInit);
  return Give(context, ContextOf(device));
}

ACCEPT(cuDevicePrimaryCtxRelease, CUdevice)
ACCEPT(cuDevicePrimaryCtxSetFlags, CUdevice, unsigned)
ACCEPT(cuCtxEnablePeerAccess, CUcontext, unsigned)

CUresult cuCtxGetCurrent(CUcontext* context) { return Give(context, CurrentContext()); }

CUresult cuCtxSetCurrent(CUcontext context) {
  if (!context_stack.empty()) context_stack.pop_back();
  if (context) context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER(kInit);
  context_stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER(kContext);
  if (context) *context = CurrentContext();
  context_stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER(kContext);
  return Give(device, CurrentContext()->device);
}

// A new "generation" stands for the contexts being destroyed and made again at the same addresses.
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  ENTER(kInit);
  return Give(id, Setting("gpus") * Setting("generation") + context->device);
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return Give(greatest, -5);
}

}  // extern "C"
}  // namespace stand_in
