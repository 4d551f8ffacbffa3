// The compiled kernels.cu, which cmake/cuda_fatbin.py builds.
#pragma once

#include <string>

namespace probe::cuda {

const void* Fatbin();
extern const int kFatbinCudaVersion;     // as CUDA_VERSION
extern const char kFatbinDescription[];  // the compiler and the GPUs

// How to build the fatbin again, with "nvcc" or "nvrtc".
inline std::string RebuildAdvice(const std::string& compiler) {
  return "repeat your `pip install` of probe with PROBE_CUDA=" + compiler +
         " set, adding --force-reinstall --no-deps --no-cache-dir";
}

}  // namespace probe::cuda
