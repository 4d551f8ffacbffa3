// What the shipped kernel is timed against, for contenders.py. All work goes on the default
// stream. Each exported function returns null, or CUDA's error.
#include <thrust/iterator/transform_iterator.h>

#include <algorithm>
#include <cub/device/device_histogram.cuh>

#include "branchless_tally.cuh"
#include "cuda/plan.h"
#include "cuda/scan_block.cuh"
#include "layouts.cuh"

#define RETURN_IF_FAILED(call) \
  if (const cudaError_t error = (call)) return cudaGetErrorString(error)

namespace probe::cuda {
namespace {

template <class Counters, template <class> class TallyOf>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    ScanWith(const __grid_constant__ Batch batch) {
  __shared__ BlockState<Counters> state;
  ScanBlock<TallyOf>(batch, state);
}

// The limit: reads every whole vector of aligned tensors, the blocks moving through them together.
__global__ void __launch_bounds__(kThreads) Read(const __grid_constant__ Batch batch) {
  uint32_t mixed = 0;
  int index = TensorAt(batch, blockIdx.x);
  for (uint32_t tile = blockIdx.x; tile < batch.tile_count; tile += gridDim.x) {
    while (batch.tensors[index + 1].first_tile <= tile) ++index;
    const TiledTensor& tensor = batch.tensors[index];
    const bool is_last = tile + 1 == batch.tensors[index + 1].first_tile;
    const uint32_t count = (kTileBytes - (is_last ? tensor.unused_bytes : 0)) / kVectorBytes;
    const uint4* vectors = reinterpret_cast<const uint4*>(tensor.data) +
                           uint64_t{tile - tensor.first_tile} * kTileVectors;
    uint4 loaded[kLoadsPerThread];
#pragma unroll
    for (int i = 0; i < kLoadsPerThread; ++i) {
      const uint32_t at = threadIdx.x + i * kThreads;
      loaded[i] = at < count ? __ldg(vectors + at) : uint4{0, 0, 0, 0};
    }
#pragma unroll
    for (const uint4& vector : loaded) mixed ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  if (mixed == 0x9e3779b9) batch.records[0] = 1;  // keeps the loads alive
}

__global__ void Spin(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {
  }
}

template <class Kernel>
const char* LaunchBatches(Kernel kernel, const Input* inputs, int count, const int64_t* limits,
                          int64_t* records) {
  int multiprocessors, blocks_on_each;
  RETURN_IF_FAILED(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
  RETURN_IF_FAILED(
      cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_on_each, kernel, kThreads, 0));
  const uint32_t resident = multiprocessors * blocks_on_each;
  for (const Batch& batch : PlanBatches(
           {inputs, inputs + count}, *reinterpret_cast<const Limits*>(limits), nullptr, records)) {
    kernel<<<std::min(batch.tile_count, resident), kThreads>>>(batch);
    RETURN_IF_FAILED(cudaGetLastError());
  }
  return nullptr;
}

template <class Counters, template <class> class TallyOf = Tally>
const char* ScanBatches(const Input* inputs, int count, const int64_t* limits, int64_t* records) {
  RETURN_IF_FAILED(cudaMemsetAsync(records, 0, sizeof(int64_t) * kRecordWidth * count));
  return LaunchBatches(ScanWith<Counters, TallyOf>, inputs, count, limits, records);
}

template <class F>
struct ToField {
  __host__ __device__ unsigned char operator()(typename F::Bits bits) const {
    return FieldOf<F>(bits & F::kMagnitudeMask);
  }
};

// Byte samples in 256 bins take CUB's quickest path. It counts no casts and finds no extremes.
constexpr int kCubBins = 256;
static_assert(kCubBins * sizeof(uint32_t) <= kRecordWidth * sizeof(int64_t));

template <class F>
const char* CubHistogram(const Input& input, int64_t* record) {
  static void* scratch = nullptr;
  size_t scratch_bytes = 64 << 20;
  if (!scratch) RETURN_IF_FAILED(cudaMalloc(&scratch, scratch_bytes));
  const auto fields = thrust::make_transform_iterator(
      static_cast<const typename F::Bits*>(input.data), ToField<F>{});
  RETURN_IF_FAILED(cub::DeviceHistogram::HistogramEven(
      scratch, scratch_bytes, fields, reinterpret_cast<uint32_t*>(record), kCubBins + 1, 0,
      kCubBins, static_cast<int>(input.size)));
  return nullptr;
}

}  // namespace

extern "C" {

const char* RunRead(const Input* inputs, int count, const int64_t* limits, int64_t* records) {
  return LaunchBatches(Read, inputs, count, limits, records);
}

const char* RunBranchless(const Input* inputs, int count, const int64_t* limits, int64_t* records) {
  return ScanBatches<LaneCounters, BranchlessTally>(inputs, count, limits, records);
}

const char* RunBlockCounters(const Input* inputs, int count, const int64_t* limits,
                             int64_t* records) {
  return ScanBatches<BlockCounters>(inputs, count, limits, records);
}

const char* RunWarpCounters(const Input* inputs, int count, const int64_t* limits,
                            int64_t* records) {
  return ScanBatches<WarpCounters>(inputs, count, limits, records);
}

// Leaves uint32 counts at the start of each record.
const char* RunCub(const Input* inputs, int count, const int64_t*, int64_t* records) {
  for (int i = 0; i < count; ++i) {
    const auto histogram = inputs[i].dtype == DType::kFloat16    ? CubHistogram<Float16>
                           : inputs[i].dtype == DType::kBFloat16 ? CubHistogram<BFloat16>
                                                                 : CubHistogram<Float32>;
    if (const char* error = histogram(inputs[i], records + i * kRecordWidth)) return error;
  }
  return nullptr;
}

const char* RunSpin(long long cycles) {
  Spin<<<1, 1>>>(cycles);
  RETURN_IF_FAILED(cudaGetLastError());
  return nullptr;
}

int CountLaunches(const Input* inputs, int count) {
  std::vector<int64_t> records(count * kRecordWidth);
  return PlanBatches({inputs, inputs + count}, {}, nullptr, records.data()).size();
}

}  // extern "C"

}  // namespace probe::cuda
