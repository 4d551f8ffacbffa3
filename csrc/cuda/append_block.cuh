// Appending a launch's records to a ring. The blocks add into the ring's scratch records, and the
// last to finish moves those to the host, so a call is one launch with no memset and no copy.
#pragma once

#include "cuda/scan_block.cuh"

namespace probe::cuda {

// Whether this is the last block to get here. If so, it sees what all the others wrote.
template <class Counters>
__device__ __forceinline__ bool FinishesLast(RingState& ring, BlockState<Counters>& state) {
  __threadfence();
  __syncthreads();  // all of the block's sums are out
  if (threadIdx.x == 0) {
    state.is_last = atomicAdd(&ring.finished_blocks, 1u) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();  // the answer is known
  return state.is_last;
}

// A warp for each record. Leaves the scratch records at zero for the next launch.
__device__ __forceinline__ void MoveRecords(const Append& append, int count) {
  constexpr int kFieldsPerLane = (kRecordWidth + kWarpSize - 1) / kWarpSize;
  const RingState& ring = *append.ring;
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int index = threadIdx.x / kWarpSize; index < count; index += kThreads / kWarpSize) {
    const int64_t place = (ring.written + index) & (ring.capacity - 1);
    const int64_t padding = append.padding ? static_cast<int64_t>(append.padding[index]) : 0;
    int64_t *record = ring.scratch + index * kRecordWidth, *row = ring.rows + place * kRecordWidth;
    int64_t values[kFieldsPerLane];
#pragma unroll
    for (int i = 0, field = lane; i < kFieldsPerLane; ++i, field += kWarpSize) {
      values[i] = field < kRecordWidth ? __ldcg(record + field) : 0;
    }
#pragma unroll
    for (int i = 0, field = lane; i < kFieldsPerLane; ++i, field += kWarpSize) {
      if (field >= kRecordWidth) break;
      row[field] = values[i] - (field == kSize || field == kZeros ? padding : 0);
      record[field] = 0;
    }
    if (lane == 0) ring.tags[place] = append.first_tag + index;
  }
}

template <class Counters>
__device__ __forceinline__ void EndStep(const Batch& batch, int count,
                                        BlockState<Counters>& state) {
  const Append& append = batch.append;
  RingState& ring = *append.ring;
  double share = 0;
#pragma unroll 1
  for (int64_t i = threadIdx.x; i < append.loss.size; i += kThreads) {
    share += ValueAt(append.loss, i);
  }
  DepositSum(share, state.loss);
  __syncthreads();  // the loss is summed

  const int64_t place = (ring.written + count) & (ring.capacity - 1);
  int64_t* row = ring.rows + place * kRecordWidth;
  if (threadIdx.x >= kStepFields && threadIdx.x < kRecordWidth) row[threadIdx.x] = 0;
  if (threadIdx.x != 0) return;
  row[kStep] = ring.steps[append.run]++;
  row[kLoss] = BitCast<int64_t>(state.loss / append.loss.size);
  row[kLossScale] = BitCast<int64_t>(ValueAt(append.loss_scale, 0));
  ring.tags[place] = append.first_tag + batch.tensor_count;
}

// For the whole block, once ScanBlock is done.
template <class Counters>
__device__ __forceinline__ void AppendBlock(const Batch& batch, BlockState<Counters>& state) {
  const Append& append = batch.append;
  if (!state.is_ring_open || !(state.scans || append.ends_step)) return;
  RingState& ring = *append.ring;
  if (!FinishesLast(ring, state)) return;

  const int count = state.scans ? batch.tensor_count : 0;
  MoveRecords(append, count);
  if (append.ends_step) EndStep(batch, count, state);
  __threadfence_system();
  __syncthreads();  // the rows are on the host
  if (threadIdx.x == 0) {
    ring.finished_blocks = 0;
    ring.written += count + append.ends_step;
    *ring.published = ring.written;
  }
}

}  // namespace probe::cuda
