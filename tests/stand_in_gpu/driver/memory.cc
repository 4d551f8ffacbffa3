// Device memory and pinned host memory: allocating, copying and filling.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "state.h"

namespace stand_in {
namespace {

// TensorFlow takes nearly all of a device at once, and uses only the start.
constexpr size_t kMostRubbish = 64 << 20;

struct Allocation {
  CUdeviceptr start;
  size_t bytes;
  CUcontext context;
  CUmemorytype type;
  bool pooled;  // such memory has a device, but names no context
};

auto& allocations = *new std::map<CUdeviceptr, Allocation>;

char* Pointer(CUdeviceptr address) { return reinterpret_cast<char*>(address); }
CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

Allocation* AllocationAt(CUdeviceptr address, size_t bytes = 1) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  Allocation& found = (--after)->second;
  return address + bytes <= found.start + found.bytes ? &found : nullptr;
}

const char* SideOf(const void* pointer) {
  const Allocation* found = AllocationAt(Address(pointer));
  return found && found->type == CU_MEMORYTYPE_DEVICE ? "device" : "host";
}

CUresult Free(CUdeviceptr address) {
  if (!allocations.count(address)) return CUDA_ERROR_INVALID_VALUE;
  Finish(allocations[address].context->streams[0]);
  allocations.erase(address);
  std::free(Pointer(address));
  return CUDA_SUCCESS;
}

CUresult NowAndWait(const Work& work) {
  Enqueue(nullptr, work);
  Finish(Resolve(nullptr));
  return CUDA_SUCCESS;
}

CUresult FillLater(CUdeviceptr address, uint32_t value, size_t width, size_t count, CUstream on) {
  if (!AllocationAt(address, width * count)) return CUDA_ERROR_INVALID_VALUE;
  return Enqueue(on, Fill(address, value, width, count));
}

}  // namespace

void* Allocate(size_t bytes, CUcontext context, CUmemorytype type, bool pooled) {
  // Exactly the size asked for, so that AddressSanitizer sees a read one byte past the end.
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes)) CannotRun("an allocation this large");
  std::memset(memory, 0xcd, std::min(bytes, kMostRubbish));
  allocations[Address(memory)] = {Address(memory), bytes, context, type, pooled};
  Log({"allocation", SideOf(memory), bytes});
  return memory;
}

Work Copy(void* to, const void* from, size_t bytes) {
  return {"copy", std::string(SideOf(from)) + " to " + SideOf(to), bytes,
          [=] { std::memmove(to, from, bytes); }};
}

Work Fill(CUdeviceptr address, uint32_t value, size_t value_bytes, size_t count) {
  const auto run = [=] {
    for (size_t i = 0; i < count; ++i) {
      std::memcpy(Pointer(address) + i * value_bytes, &value, value_bytes);
    }
  };
  return {"memset", "", value_bytes * count, run};
}

extern "C" {

CUresult cuMemGetInfo(size_t* free, size_t* total) { return Give(free, *total = kDeviceBytes); }

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  ENTER(kNoCapture);
  if (!bytes) return CUDA_ERROR_INVALID_VALUE;
  return Give(address, Allocate(bytes, CurrentContext(), CU_MEMORYTYPE_DEVICE));
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER(kInit);
  return Free(address);
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned) {
  ENTER(kNoCapture);
  return Give(pointer, Allocate(bytes, CurrentContext(), CU_MEMORYTYPE_HOST));
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
  ENTER(kContext);
  const Allocation* found = AllocationAt(Address(pointer));
  if (!found || found->type != CU_MEMORYTYPE_HOST) return CUDA_ERROR_INVALID_VALUE;
  return Give(address, pointer);
}

CUresult cuMemFreeHost(void* pointer) {
  ENTER(kNoCapture);
  return Free(Address(pointer));
}

// Virtual memory, as TensorFlow uses it: a reservation is mapped whole, to one device.

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return Give(bytes, 2 << 20);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t, const CUmemAllocationProp* where,
                     unsigned long long) {
  ENTER(kInit);
  return Give(handle, ContextOf(where->location.id));
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  ENTER(kInit);
  return Give(address, Allocate(bytes, ContextOf(0), CU_MEMORYTYPE_DEVICE, true));
}

CUresult cuMemMap(CUdeviceptr address, size_t, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  ENTER(kInit);
  return Give(&AllocationAt(address)->context, handle);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
  ENTER(kInit);
  return Free(address);
}

ACCEPT(cuMemSetAccess, CUdeviceptr, size_t, const CUmemAccessDesc*, size_t)
ACCEPT(cuMemUnmap, CUdeviceptr, size_t)
ACCEPT(cuMemRelease, CUmemGenericAllocationHandle)

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  ENTER(kInit);
  const Allocation* found = AllocationAt(address);
  if (!found) return CUDA_ERROR_NOT_FOUND;
  if (start) *start = found->start;
  if (bytes) *bytes = found->bytes;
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
      Give(static_cast<unsigned*>(values[i]), found ? unsigned{found->type} : 0);
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      Give(static_cast<int*>(values[i]), found ? found->context->device : CU_DEVICE_INVALID);
    } else {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER(kInit);
  if (!AllocationAt(address)) return CUDA_ERROR_INVALID_VALUE;
  return cuPointerGetAttributes(1, &attribute, &value, address);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  ENTER(kNoCapture);
  if (!AllocationAt(to, bytes)) return CUDA_ERROR_INVALID_VALUE;
  return NowAndWait(Copy(Pointer(to), from, bytes));
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  ENTER(kNoCapture);
  if (!AllocationAt(from, bytes)) return CUDA_ERROR_INVALID_VALUE;
  return NowAndWait(Copy(to, Pointer(from), bytes));
}

// The driver has done with pageable memory by the time that it returns; not so with pinned memory.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  ENTER(kContext);
  if (!bytes) return CUDA_SUCCESS;  // JAX's empty arrays have no address
  if (!AllocationAt(to, bytes)) return CUDA_ERROR_INVALID_VALUE;
  Work work = Copy(Pointer(to), from, bytes);
  if (!AllocationAt(Address(from))) {
    work.run = [to, staged = std::string(static_cast<const char*>(from), bytes)] {
      staged.copy(Pointer(to), staged.size());
    };
  }
  return Enqueue(stream, work);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER(kContext);
  if (!AllocationAt(from, bytes)) return CUDA_ERROR_INVALID_VALUE;
  Enqueue(stream, Copy(to, Pointer(from), bytes));
  if (!AllocationAt(Address(to))) Finish(Resolve(stream));
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER(kContext);
  return Enqueue(stream, Copy(Pointer(to), Pointer(from), bytes));
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes,
                           CUstream stream) {
  return cuMemcpyDtoDAsync(to, from, bytes, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream) {
  ENTER(kContext);
  return FillLater(address, value, 1, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream) {
  ENTER(kContext);
  return FillLater(address, value, 4, count, stream);
}

CUresult cuMemsetD8(CUdeviceptr address, unsigned char value, size_t count) {
  ENTER(kNoCapture);
  return NowAndWait(Fill(address, value, 1, count));
}

CUresult cuMemsetD32(CUdeviceptr address, unsigned value, size_t count) {
  ENTER(kNoCapture);
  return NowAndWait(Fill(address, value, 4, count));
}

int StandInAllocations() {
  const std::lock_guard lock(Mutex());
  return allocations.size();
}

void* StandInAllocate(size_t bytes, int device, bool pooled) {
  const std::lock_guard lock(Mutex());
  cuInit(0);  // as the library that made the array would have
  return Allocate(bytes, ContextOf(device), CU_MEMORYTYPE_DEVICE, pooled);
}

void StandInCopyLater(void* to, const void* from, size_t bytes, CUstream stream) {
  const std::lock_guard lock(Mutex());
  Enqueue(stream, Copy(to, from, bytes));
}

}  // extern "C"
}  // namespace stand_in
