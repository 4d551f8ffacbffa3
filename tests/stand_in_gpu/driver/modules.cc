// Modules and launches. probe's kernels run on the emulator, and everyone else's from their PTX.
#include <cstdlib>
#include <cstring>

#include "kernels.h"
#include "state.h"
#include "threads.h"

namespace stand_in {
namespace {

struct FatbinHeader {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t content_bytes;
};
constexpr uint32_t kFatbinMagic = 0xba55ed50;

bool IsFatbin(const void* image) { return !std::memcmp(image, &kFatbinMagic, 4); }

}  // namespace

// A fatbin, or the PTX text that the stand-in ptxas handed on.
std::string ImageAt(const void* image) {
  const auto* bytes = static_cast<const char*>(image);
  if (!IsFatbin(image)) return bytes;
  const auto* header = static_cast<const FatbinHeader*>(image);
  return {bytes, header->header_bytes + header->content_bytes};
}

Work Kernel(CUfunction function, dim3 grid, dim3 block, void** arguments) {
  const emulator::Kernel own = emulator::FindKernel(function->name);
  if (!own) return {"kernel", function->name, 0, BindPtx(function, grid, block, arguments)};
  const auto order = static_cast<emulator::Order>(Setting("order"));
  return {"kernel", function->name, 0,
          [=, thread = own(arguments[0])] { emulator::RunGrid(grid.x, block.x, order, thread); }};
}

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER(kNoCapture);
  const auto* kept = new std::string(ImageAt(image));
  if (!IsFatbin(image) && kept->find(".version") == kept->npos) return CUDA_ERROR_INVALID_IMAGE;
  return Give(module, new CUmod_st{CurrentContext(), kept->c_str()});
}

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER(kNoCapture);
  return Give(function, new CUfunc_st{*module, name});
}

// XLA's constants, which its PTX declares as `.b8 name[8];` or `.b8 name[8] = {1, 2};`.
CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule module, const char* name) {
  ENTER(kContext);
  const std::string declaration = std::string(" ") + name + "[";
  const char* found = std::strstr(module->image, declaration.c_str());
  if (!found) return CUDA_ERROR_NOT_FOUND;
  char* next;
  *bytes = std::strtol(found + declaration.size(), &next, 10);
  char* data = static_cast<char*>(Allocate(*bytes, module->context, CU_MEMORYTYPE_DEVICE));
  std::memset(data, 0, *bytes);
  Give(address, data);
  if (next[1] == ';') return CUDA_SUCCESS;
  for (next = std::strchr(next, '{'); *next != '}';) *data++ = std::strtol(next + 1, &next, 10);
  return CUDA_SUCCESS;
}

ACCEPT(cuModuleUnload, CUmodule)
ACCEPT(cuFuncSetAttribute, CUfunction, CUfunction_attribute, int)
ACCEPT(cuFuncSetCacheConfig, CUfunction, CUfunc_cache)

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  return Give(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  ENTER(kContext);
  return Give(blocks, 1);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int, size_t,
                                                              unsigned) {
  return Give(blocks, 1);
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void** arguments, void**) {
  ENTER(kContext);
  const CUcontext context = CurrentContext(), owner = function->module.context;
  if ((owner && owner != context) || Resolve(stream)->context != context) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  if (grid_x == 0) return CUDA_ERROR_INVALID_VALUE;
  Count("launches on GPU " + std::to_string(context->device));
  return Enqueue(
      stream, Kernel(function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, arguments));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments,
                          void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
}

void StandInAfterNextBlock(void (*action)()) { emulator::after_next_block = action; }

uint64_t StandInVectorLoads() {
  const std::lock_guard lock(Mutex());
  return emulator::vector_loads;
}

}  // extern "C"
}  // namespace stand_in
