// The kernels' entry points. They are found by name in the embedded fatbin: see module.cc.
#include "cuda/append_block.cuh"
#include "cuda/gather.h"
#include "cuda/round_block.cuh"

namespace probe::cuda {

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    probe_scan(const __grid_constant__ Batch batch) {
  __shared__ BlockState<LaneCounters> state;
  ScanBlock(batch, state);
  WritePeak(batch, state);
  AppendBlock(batch, state);
}

// Leaves each tensor's largest magnitude in its record, for probe_round.
extern "C" __global__ void __launch_bounds__(kRoundThreads)
    probe_largest(const __grid_constant__ RoundBatch batch) {
  __shared__ RoundState state;
  RoundBatchShare<true>(batch, state);
}

extern "C" __global__ void __launch_bounds__(kRoundThreads, 2)
    probe_round(const __grid_constant__ RoundBatch batch) {
  __shared__ RoundState state;
  RoundBatchShare<false>(batch, state);
}

// A block for each tile.
extern "C" __global__ void __launch_bounds__(kThreads)
    probe_keep(const __grid_constant__ KeepBatch batch) {
  if (!IsDue(batch.ring, batch.ring->every, batch.run, batch.follows_end)) return;
  const int index = TensorAt(batch, blockIdx.x);
  const TiledTensor& tensor = batch.tensors[index];
  const bool is_last = blockIdx.x + 1 == batch.tensors[index + 1].first_tile;
  const int count = (kTileBytes - is_last * tensor.unused_bytes) / sizeof(float);
  const float* __restrict__ values = reinterpret_cast<const float*>(tensor.data) +
                                     int64_t{blockIdx.x - tensor.first_tile} * kKeptBlockValues;
  float* __restrict__ kept = batch.kept + int64_t{blockIdx.x} * kKeptBlockValues;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads) {
    kept[i] = batch.what == Keeping::kCopy ? values[i] : values[i] - kept[i];
  }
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
