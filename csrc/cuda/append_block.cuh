// Appending a launch's records to a ring. The blocks add into the ring's scratch records, and the
// last to finish moves those to the host, so a call is one launch with no memset and no copy.
#pragma once

#include "cuda/scan_block.cuh"

namespace probe::cuda {

// The host may open or close the ring, or renumber its steps, in the middle of a launch. So every
// block reports, even to a closed ring, and says what it found. One word holds the three counts.
enum Vote : int { kFinished, kFoundOpen, kScanned };
constexpr int kVoteBits = 16;
static_assert(kPeakSlots < 1 << kVoteBits, "no launch has more blocks than that");

__device__ __forceinline__ unsigned Votes(unsigned long long votes, Vote vote) {
  return votes >> (vote * kVoteBits) & ((1 << kVoteBits) - 1);
}

// The votes of the blocks so far, this one included. The last sees what all the others wrote.
template <class Counters>
__device__ __forceinline__ unsigned long long CastVote(RingState& ring,
                                                       BlockState<Counters>& state) {
  __threadfence();
  __syncthreads();  // all of the block's sums are out
  if (threadIdx.x == 0) {
    const unsigned long long own = 1 | uint64_t{state.is_ring_open} << (kFoundOpen * kVoteBits) |
                                   uint64_t{state.scans} << (kScanned * kVoteBits);
    state.votes = atomicAdd(&ring.finished_blocks, own) + own;
    __threadfence();
  }
  __syncthreads();  // the answer is known
  return state.votes;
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
  if (!append.ring) return;
  RingState& ring = *append.ring;
  const unsigned long long votes = CastVote(ring, state);
  if (Votes(votes, kFinished) != gridDim.x) return;
  if (threadIdx.x == 0) ring.finished_blocks = 0;

  const bool is_whole = Votes(votes, kScanned) == gridDim.x;
  if (!is_whole && Votes(votes, kScanned)) {
    // This block may have found the ring closed, and have an old pointer in its cache.
    auto* scratch = reinterpret_cast<int64_t*>(__ldcg(reinterpret_cast<int64_t*>(&ring.scratch)));
    for (int i = threadIdx.x; i < batch.tensor_count * kRecordWidth; i += kThreads) scratch[i] = 0;
  }
  if (Votes(votes, kFoundOpen) != gridDim.x || !(is_whole || append.ends_step)) return;

  const int count = is_whole ? batch.tensor_count : 0;
  MoveRecords(append, count);
  if (append.ends_step) EndStep(batch, count, state);
  __threadfence_system();
  __syncthreads();  // the rows are on the host
  if (threadIdx.x == 0) {
    ring.written += count + append.ends_step;
    *ring.published = ring.written;
  }
}

}  // namespace probe::cuda
