// One block's share of a batch. Each block takes an equal run of consecutive tiles, so it meets
// few tensors, and touches the records in global memory only when it leaves one.
#pragma once

#include "cuda/tally.cuh"

namespace probe::cuda {

// A block also flushes after this many tiles, so that no narrow counter can wrap, and so that a
// thread adds only 1,024 squares in float32, which leaves a norm within 3e-5.
constexpr uint32_t kMaxTilesPerFlush = 32;
// A thread's 16-bit counts grow by at most one for each 4-byte word, head and tail included.
static_assert(uint64_t{kMaxTilesPerFlush} * kTileBytes / 4 / kThreads + 1 <= 0xffff);
static_assert(uint64_t{kMaxTilesPerFlush} * kTileBytes <= 0xffffffff, "32-bit counts and offsets");
static_assert(kRows <= kThreads && kRecordWidth <= kThreads, "a thread for each row and field");
static_assert(kPeakSlots == kThreads, "and for each slot");

template <class Counters>
struct BlockState {
  Counters counters;
  uint32_t totals[kMinKey];
  unsigned long long keys[kSquares - kMinKey];
  double squares[kSquareSums];
  unsigned long long peak;  // of all that the block has read, as a float64's magnitude
  // What the launch is to do. One thread finds that out, so that all agree though a ring closes.
  Limits limits;
  int64_t* records;  // null if only the peak is wanted
  bool scans, is_ring_open;
  // For append_block.cuh.
  unsigned long long votes;
  double loss;
};

// threadIdx.x, read anew. Otherwise the addresses that come from it are worked out before the hot
// loop, and spill.
__device__ __forceinline__ uint32_t FreshThreadIndex() {
  uint32_t index = threadIdx.x;
#ifdef __CUDACC__
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
#endif
  return index;
}

// The hot loop, a tile at a time: all of a thread's loads, then its counting. Other warps cover
// the wait. Loading a tile ahead does not help, as ptxas puts both tiles on one scoreboard.
template <class F, class Visit>
__device__ __forceinline__ void VisitVectors(const uint4* vectors, uint32_t count, Visit visit) {
  // float64's wider tally leaves registers for only half the loads.
  constexpr int kLoads = F::kDType == DType::kFloat64 ? kLoadsPerThread / 2 : kLoadsPerThread;
  constexpr int kWords = kVectorBytes / sizeof(typename Magnitudes<F>::Word);
  constexpr int kStride = kLoads * kThreads;
  const uint4* own = vectors + threadIdx.x;
#pragma unroll 1
  for (int left = count - threadIdx.x; left > 0; left -= kStride, own += kStride) {
    typename Magnitudes<F>::Word words[kLoads * kWords];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint4 vector = i * kThreads < left ? __ldg(own + i * kThreads) : uint4{0, 0, 0, 0};
      auto* word = words + i * kWords;
      if constexpr (F::kDType == DType::kFloat64) {
        word[0] = uint64_t{vector.y} << 32 | vector.x;
        word[1] = uint64_t{vector.w} << 32 | vector.z;
      } else {
        word[0] = vector.x, word[1] = vector.y, word[2] = vector.z, word[3] = vector.w;
      }
    }
    visit(words);
  }
}

// Visits this thread's words of the data, an array at a time, padded with zeros.
template <class F, class Visit>
__device__ __forceinline__ void VisitWords(const char* data, uint32_t bytes, Visit visit) {
  using Word = typename Magnitudes<F>::Word;
  const uint32_t to_aligned = -reinterpret_cast<uint64_t>(data) % kVectorBytes;
  // Values that straddle the 16-byte boundaries are all head.
  const uint32_t head =
      to_aligned % sizeof(typename F::Bits) || to_aligned > bytes ? bytes : to_aligned;
  const uint32_t vectors = (bytes - head) / kVectorBytes;
  const uint32_t body = vectors * kVectorBytes;

  VisitVectors<F>(reinterpret_cast<const uint4*>(data + head), vectors, visit);
#pragma unroll 1
  for (uint32_t at = FreshThreadIndex() * sizeof(Word); at < bytes - body;
       at += kThreads * sizeof(Word)) {
    Word word[1] = {};
#pragma unroll
    for (uint32_t i = 0; i < sizeof(Word); ++i) {
      // By bytes, because the head and the tail may have no alignment at all.
      const uint32_t offset = at + i < head ? at + i : at + i + body;
      if (offset < bytes) word[0] |= Word{static_cast<unsigned char>(data[offset])} << (8 * i);
    }
    visit(word);
  }
}

// Three blocks on a multiprocessor leave each thread 40 registers. Other cards take two: sm_70 and
// Blackwell would spill, and sm_75 has too few threads.
#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ < 800 || __CUDA_ARCH__ >= 1000)
constexpr int kResidentBlocks = 2;
#else
constexpr int kResidentBlocks = 3;
#endif

// It spares a copy of a kernel's argument. sm_60 lacks it, and there inlining does the same.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#undef __grid_constant__
#define __grid_constant__
#endif

template <class AnyTally, class Counters>
__device__ __forceinline__ void DepositExtremes(const AnyTally& tally,
                                                BlockState<Counters>& state) {
  auto smallest = tally.Smallest(), largest = tally.Largest();
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    const auto other_smallest = __shfl_xor_sync(0xffffffff, smallest, distance);
    const auto other_largest = __shfl_xor_sync(0xffffffff, largest, distance);
    smallest = other_smallest < smallest ? other_smallest : smallest;
    largest = other_largest > largest ? other_largest : largest;
  }
  if (threadIdx.x % kWarpSize == 0 && largest != 0) {
    atomicMax(&state.keys[0], static_cast<unsigned long long>(MinKey(smallest)));
    atomicMax(&state.keys[1], static_cast<unsigned long long>(largest));
  }
}

// Adds every thread's `value` to `total`, which is in shared memory.
__device__ __forceinline__ void DepositSum(double value, double& total) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += BitCast<double>(__shfl_xor_sync(0xffffffff, BitCast<uint64_t>(value), distance));
  }
  if (threadIdx.x % kWarpSize == 0 && value != 0) atomicAdd(&total, value);
}

// A second reading, because three sums do not fit in the registers beside float64's tally.
__device__ __forceinline__ void DepositFloat64Squares(const char* data, uint32_t bytes,
                                                      double* totals) {
  double sums[kSquareSums] = {};
  VisitWords<Float64>(data, bytes, [&](const auto& words) {
#pragma unroll
    for (const uint64_t word : words) {
      const uint64_t magnitude = word & Float64::kMagnitudeMask;
      const Scaled x = ScaledForSquaring<Float64>(magnitude < Float64::kInfinity ? magnitude : 0);
#pragma unroll
      for (int i = 0; i < kSquareSums; ++i) {
        sums[i] += x.field == kSquares + i ? x.value * x.value : 0;
      }
    }
  });
#pragma unroll
  for (int i = 0; i < kSquareSums; ++i) DepositSum(sums[i], totals[i]);
}

// Sums each row's copies into `totals`, and leaves the counters at zero.
template <class F, class Counters>
__device__ __forceinline__ void FoldRows(BlockState<Counters>& state) {
  const uint32_t row = FreshThreadIndex();
  if (row >= kRows) return;
  uint32_t sum = 0;
#pragma unroll 8
  for (int i = 0; i < Counters::kCopies; ++i) {
    // Each thread starts at another copy, and so in another bank.
    uint32_t& count = state.counters.counts[row][(row + i) % Counters::kCopies];
    sum += count;
    count = 0;
  }
  if (sum == 0 || (row == kTinyRow && !kHasTinyValues<F>)) return;
  if (row <= kInfRow) {
    const uint32_t magnitude = row == kTinyRow ? 1 : row << Float32::kMantissaBits;
    atomicAdd(&state.totals[FieldOf<Float32>(magnitude)], sum);
  }
  if (row == kNanRow) atomicAdd(&state.totals[kNans], sum);
  if (row <= kNanRow) atomicSub(&state.totals[kZeros], sum);
  if (row < kInfRow) atomicAdd(&state.totals[kUnderflow], sum);
  if (row == kSurvivorRow) atomicSub(&state.totals[kUnderflow], sum);
  if (row == kOverflowRow) atomicAdd(&state.totals[kOverflow], sum);
  if (row == kSubnormalRow) atomicAdd(&state.totals[kSubnormal], sum);
}

// Merges the totals of `size` values into record `index` and the peak, and leaves them at zero.
template <class F, class Counters>
__device__ __forceinline__ void Publish(BlockState<Counters>& state, uint32_t size, int index) {
  using Word = unsigned long long;
  const int field = FreshThreadIndex();
  Word* const records = reinterpret_cast<Word*>(state.records);
  const int at = index * kRecordWidth + field;
  if (field < kMinKey) {
    const uint32_t total = state.totals[field] + (field == kSize || field == kZeros ? size : 0);
    state.totals[field] = 0;
    if (total && records) atomicAdd(records + at, Word{total});
    if (total && (field == kNans || field == kInfs))
      atomicMax(&state.peak, Word{Float64::kInfinity});
  } else if (field < kSquares) {
    const Word key = state.keys[field - kMinKey];
    state.keys[field - kMinKey] = 0;
    if (key && records) atomicMax(records + at, key);
    if (field == kMaxKey) atomicMax(&state.peak, Word{Widened<F>(key)});
  } else if (field < kErrorSquares) {
    const double squares = state.squares[field - kSquares];
    state.squares[field - kSquares] = 0;
    if (squares != 0 && records) atomicAdd(reinterpret_cast<double*>(records + at), squares);
  }
}

// Adds `bytes` of the batch's tensor `index` to its record.
template <class F, template <class> class TallyOf, class Counters>
__device__ __forceinline__ void ScanSegment(const char* data, uint32_t bytes, int index,
                                            BlockState<Counters>& state) {
  TallyOf<F> tally(state.limits.by_dtype[static_cast<int>(F::kDType)]);
  VisitWords<F>(data, bytes, [&](auto& words) { tally.Add(words, state.counters); });
  tally.Deposit(state.counters);

  __syncthreads();  // every value is counted, and the last totals are published
  FoldRows<F>(state);
  DepositExtremes(tally, state);
  if constexpr (F::kDType == DType::kFloat64) {
    DepositFloat64Squares(data, bytes, state.squares);
  } else {
    DepositSum(tally.Squares(), state.squares[0]);
  }
  __syncthreads();  // the totals are whole, and the counters are clear
  Publish<F>(state, bytes / sizeof(typename F::Bits), index);
}

// The last tensor that starts at or before `tile`.
template <class AnyBatch>
__device__ __forceinline__ int TensorAt(const AnyBatch& batch, uint32_t tile) {
  int low = 0;
  for (int high = batch.tensor_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (batch.tensors[middle].first_tile <= tile ? low : high) = middle;
  }
  return low;
}

__device__ __forceinline__ bool IsDue(const RingState* ring, int64_t every, int run,
                                      bool follows_end) {
  return every == 1 || (every && (run == kNoRun || (ring->steps[run] - follows_end) % every == 0));
}

template <class Counters>
__device__ __forceinline__ void ReadOrders(const Batch& batch, BlockState<Counters>& state) {
  const RingState* ring = batch.append.ring;
  const int64_t every = ring ? ring->every : 1;
  const bool is_due = IsDue(ring, every, batch.append.run, batch.append.follows_end);
  state.is_ring_open = ring && every;
  state.scans = is_due && !(batch.enabled && *batch.enabled == 0);
  state.records = ring && state.scans ? ring->scratch : batch.records;
  state.limits = ring && state.scans ? ring->limits : batch.limits;
  state.peak = 0;
  state.loss = 0;
}

// bench/gpu races other tallies and counters against the shipped ones.
template <template <class> class TallyOf = Tally, class Counters>
__device__ __forceinline__ void ScanBlock(const Batch& batch, BlockState<Counters>& state) {
  if (threadIdx.x == kThreads - 1) ReadOrders(batch, state);
  for (int i = threadIdx.x; i < kRows * Counters::kCopies; i += kThreads) {
    state.counters.counts[i / Counters::kCopies][i % Counters::kCopies] = 0;
  }
  if (threadIdx.x < kMinKey) state.totals[threadIdx.x] = 0;
  if (threadIdx.x < kSquares - kMinKey) state.keys[threadIdx.x] = 0;
  if (threadIdx.x < kSquareSums) state.squares[threadIdx.x] = 0;
  __syncthreads();  // the state is clear
  if (!state.scans && !batch.peaks) return;

  uint32_t tile = uint64_t{batch.tile_count} * blockIdx.x / gridDim.x;
  const uint32_t block_end = uint64_t{batch.tile_count} * (blockIdx.x + 1) / gridDim.x;
  for (int index = TensorAt(batch, tile); tile < block_end;) {
    while (batch.tensors[index + 1].first_tile <= tile) ++index;
    const TiledTensor& tensor = batch.tensors[index];
    const uint32_t tensor_end = batch.tensors[index + 1].first_tile;
    uint32_t tiles = (tensor_end < block_end ? tensor_end : block_end) - tile;
    if (tiles > kMaxTilesPerFlush) tiles = kMaxTilesPerFlush;

    const char* data = tensor.data + uint64_t{tile - tensor.first_tile} * kTileBytes;
    tile += tiles;
    const uint32_t bytes = tiles * kTileBytes - (tile == tensor_end ? tensor.unused_bytes : 0);
    switch (static_cast<DType>(tensor.dtype)) {
      case DType::kFloat16:
        ScanSegment<Float16, TallyOf>(data, bytes, index, state);
        break;
      case DType::kBFloat16:
        ScanSegment<BFloat16, TallyOf>(data, bytes, index, state);
        break;
      case DType::kFloat32:
        ScanSegment<Float32, TallyOf>(data, bytes, index, state);
        break;
      case DType::kFloat64:
        ScanSegment<Float64, TallyOf>(data, bytes, index, state);
        break;
    }
  }
}

// For the whole block, once ScanBlock is done.
template <class Counters>
__device__ __forceinline__ void WritePeak(const Batch& batch, BlockState<Counters>& state) {
  if (!batch.peaks) return;
  __syncthreads();  // the last totals are published
  auto* slots = reinterpret_cast<unsigned long long*>(batch.peaks);
  const unsigned slot = threadIdx.x;
  if (slot == blockIdx.x && !(batch.follows && slots[slot] > state.peak)) slots[slot] = state.peak;
  if (slot >= gridDim.x && blockIdx.x == 0 && !batch.follows) slots[slot] = 0;
}

}  // namespace probe::cuda
