#include "cuda/fatbin.h"

// In the section that nvcc would use, so that cuobjdump finds the kernels in our libraries.
asm(".pushsection .nv_fatbin, \"a\"\n"
    ".balign 16\n"
    ".globl probe_fatbin\n"
    ".hidden probe_fatbin\n"
    "probe_fatbin:\n"
    ".incbin \"" PROBE_FATBIN_PATH
    "\"\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const char probe_fatbin[];

namespace probe::cuda {

const void* Fatbin() { return probe_fatbin; }
const int kFatbinCudaVersion = PROBE_FATBIN_CUDA_VERSION;
const char kFatbinDescription[] = PROBE_FATBIN_DESCRIPTION;

}  // namespace probe::cuda
