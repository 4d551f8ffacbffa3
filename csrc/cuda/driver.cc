#include "cuda/driver.h"

#include <dlfcn.h>

#include <stdexcept>

#include "cuda/fatbin.h"

// Two steps, so that cuda.h's renaming (cuMemAlloc to cuMemAlloc_v2) applies first.
#define PROBE_QUOTE(name) #name
#define PROBE_SYMBOL(function) PROBE_QUOTE(function)

namespace probe::cuda {
namespace {

constexpr int kOldestDriver = 12000;

std::string Describe(const Driver& driver, CUresult result, const char* function) {
  const char *name = nullptr, *text = nullptr;
  if (driver.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      driver.cuGetErrorString(result, &text) != CUDA_SUCCESS) {
    return std::string(function) + " failed with CUDA error " + std::to_string(result);
  }
  return std::string(function) + " failed with " + name + " (" + text + ")";
}

template <class Function>
void Find(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (!function) {
    throw std::runtime_error(std::string("libcuda.so.1 has no ") + symbol +
                             ". Fix: reinstall the NVIDIA driver");
  }
}

// Code from any toolkit runs on every driver of the same major version or a later one.
void CheckVersion(int version) {
  const int needed = kFatbinCudaVersion / 1000;
  if (version / 1000 >= needed) return;
  const std::string cause = "the NVIDIA driver supports CUDA " + VersionText(version) +
                            ", and the kernels were built with CUDA " +
                            VersionText(kFatbinCudaVersion) + ". Fix: ";
  if (version < kOldestDriver) {
    throw std::runtime_error(cause + "update the driver to one for CUDA " + std::to_string(needed));
  }
  throw std::runtime_error(cause + "build them for CUDA 12 (" + RebuildAdvice("nvrtc") +
                           "), or update the driver to one for CUDA " + std::to_string(needed));
}

Driver Open() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) {
    throw std::runtime_error(std::string("no NVIDIA driver was found (") + dlerror() +
                             "). Fix: install the driver, or start the container with --gpus all");
  }
  Driver driver;
  decltype(&cuDriverGetVersion) get_version;
  Find(library, "cuDriverGetVersion", get_version);
  if (const CUresult result = get_version(&driver.version)) {
    throw std::runtime_error("libcuda.so.1 is not a working driver (CUDA error " +
                             std::to_string(result) +
                             "). Fix: take the toolkit's stubs folder off LD_LIBRARY_PATH");
  }
  CheckVersion(driver.version);
#define PROBE_FIND(function) Find(library, PROBE_SYMBOL(function), driver.function);
  PROBE_DRIVER_FUNCTIONS(PROBE_FIND)
#undef PROBE_FIND
  if (const CUresult result = driver.cuInit(0)) {
    throw std::runtime_error(Describe(driver, result, "cuInit") +
                             ". Fix: check that nvidia-smi lists a GPU and that "
                             "CUDA_VISIBLE_DEVICES does not hide it");
  }
  return driver;
}

}  // namespace

const Driver& Driver::Get() {
  static const Driver driver = Open();
  return driver;
}

void Check(CUresult result, const char* function) {
  if (result != CUDA_SUCCESS) throw std::runtime_error(Describe(Driver::Get(), result, function));
}

std::string VersionText(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string DescribeDevice() {
  CUdevice device;
  char name[256];
  int major, minor;
  PROBE_CU(cuCtxGetDevice, &device);
  PROBE_CU(cuDeviceGetName, name, sizeof(name), device);
  PROBE_CU(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  PROBE_CU(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return std::string(name) + " (sm_" + std::to_string(10 * major + minor) + ")";
}

}  // namespace probe::cuda
