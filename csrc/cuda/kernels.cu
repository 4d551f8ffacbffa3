// The kernels' entry points. They are found by name in the embedded fatbin: see module.cc.
#include "cuda/append_block.cuh"
#include "cuda/gather.h"

namespace probe::cuda {

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    probe_scan(const __grid_constant__ Batch batch) {
  __shared__ BlockState<LaneCounters> state;
  ScanBlock(batch, state);
  WritePeak(batch, state);
  AppendBlock(batch, state);
}

// Only probe.scan on an array with gaps comes here, so it is kept simple: a thread for each value.
extern "C" __global__ void __launch_bounds__(kGatherThreads)
    probe_gather(const __grid_constant__ Gather gather) {
  const int64_t index = int64_t{blockIdx.x} * kGatherThreads + threadIdx.x;
  if (index >= gather.count) return;
  const char* source = gather.source;
  int64_t rest = gather.first + index;
  for (int i = 0; i < gather.axis_count; ++i) {
    source += rest % gather.axes[i].length * gather.axes[i].stride;
    rest /= gather.axes[i].length;
  }
  char* destination = gather.destination + index * gather.value_bytes;
  for (int i = 0; i < gather.value_bytes; ++i) destination[i] = source[i];
}

}  // namespace probe::cuda
