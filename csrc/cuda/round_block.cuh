// core/scaled.h's rounding on a GPU. A thread takes a whole block of the format, so that its scale
// needs no exchange. These launches come before the plain scan, which completes their records.
#pragma once

#include "cuda/scan_block.cuh"

namespace probe::cuda {

struct RoundState {
  unsigned long long counts[kMinKey - kOverflow], largest;
  double error_squares;
  int64_t* records;  // null if there is nothing to do
};

// A block of the format. Only reading depends on the dtype, since each copy of the rest would take
// seconds to compile for every card.
class SpanValues {
 public:
  static constexpr int kHalf = kLargestBlock / 2;

  __device__ __forceinline__ SpanValues(const Input& input, Blocks::Span span)
      : data_(static_cast<const char*>(input.data) + span.first * BytesPerValue(input.dtype)),
        dtype_(input.dtype),
        size_(span.size) {}

  __device__ __forceinline__ int size() const { return size_; }

  // Magnitudes, in which inf and NaN read as zero.
  __device__ __forceinline__ double operator()(int index) const {
    double value = 0;
    WithFormat(dtype_, [&](auto format) {
      using F = decltype(format);
      value = MagnitudeValue<F>(FiniteMagnitudeAt<F>(data_, index));
    });
    return value;
  }

  __device__ __forceinline__ bool IsInVectors() const {
    return dtype_ != DType::kFloat64 && size_ % kHalf == 0 &&
           reinterpret_cast<uint64_t>(data_) % kVectorBytes == 0;
  }

  // All of them, if it IsInVectors. Gives the largest.
  __device__ __forceinline__ float Load(float (&values)[kLargestBlock]) const {
    if (dtype_ == DType::kFloat16) LoadAs<Float16>(values);
    if (dtype_ == DType::kBFloat16) LoadAs<BFloat16>(values);
    if (dtype_ == DType::kFloat32) LoadAs<Float32>(values);
    float largest = 0;
#pragma unroll
    for (float& value : values) {
      value = value < __uint_as_float(Float32::kInfinity) ? value : 0;
      largest = Greater(largest, value);
    }
    return largest;
  }

 private:
  template <class F>
  __device__ __forceinline__ void LoadAs(float (&values)[kLargestBlock]) const {
    using Bits = typename F::Bits;
    constexpr int kInVector = kVectorBytes / sizeof(Bits), kInWord = 4 / sizeof(Bits);
    const auto* vectors = reinterpret_cast<const uint4*>(data_);
#pragma unroll
    for (int at = 0; at < kLargestBlock; at += kInVector) {
      const uint4 vector = at < size_ ? __ldg(vectors + at / kInVector) : uint4{0, 0, 0, 0};
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int i = 0; i < kInVector; ++i) {
        const uint32_t bits = words[i / kInWord] >> (i % kInWord * 16) & F::kMagnitudeMask;
        values[at + i] = __uint_as_float(
            F::kDType == DType::kFloat16 ? WidenFloat16(bits) : bits << (32 - 8 * sizeof(Bits)));
      }
    }
  }

  const char* data_;
  DType dtype_;
  int size_;
};

// Calls `visit` with each of this thread's blocks among `tiles` tiles of the tensor.
template <class Visit>
__device__ __forceinline__ void VisitSpans(const Input& input, const Scaling& scaling,
                                           uint32_t tile, uint32_t tiles, Visit visit) {
  const Blocks blocks(input, scaling);
  const int64_t end = Lesser(int64_t{tile + tiles} * kRoundThreads, blocks.count());
#pragma unroll 1
  for (int64_t index = int64_t{tile} * kRoundThreads + threadIdx.x; index < end;
       index += kRoundThreads) {
    visit(SpanValues(input, blocks.At(index)));
  }
}

__device__ __forceinline__ void FindLargest(const Input& input, uint32_t tile, uint32_t tiles,
                                            RoundState& state) {
  double largest = 0;
  VisitSpans(input, ForFindingLargest(), tile, tiles, [&](const SpanValues& span) {
    if (span.IsInVectors()) {
      float values[kLargestBlock] = {};
      largest = Greater<double>(largest, span.Load(values));
    } else {
#pragma unroll 1
      for (int i = 0; i < span.size(); ++i) largest = Greater(largest, span(i));
    }
  });
  unsigned long long bits = BitCast<uint64_t>(largest);
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    bits = Greater(bits, __shfl_xor_sync(0xffffffff, bits, distance));
  }
  if (threadIdx.x % kWarpSize == 0) atomicMax(&state.largest, bits);
}

// A float64's magnitude as one of F, which holds it exactly.
template <class F>
__device__ __forceinline__ uint64_t Narrowed(uint64_t wide) {
  if constexpr (F::kDType == DType::kFloat64) return wide;
  const int exponent = Greater(static_cast<int>(wide >> 52) - Float64::kBias, 1 - F::kBias);
  const double mantissa = BitCast<double>(wide) * PowerOfTwo(F::kMantissaBits - exponent);
  return (uint64_t(exponent + F::kBias - 1) << F::kMantissaBits) + static_cast<uint64_t>(mantissa);
}

template <bool kHasOneScale>
__device__ __forceinline__ void RoundVectors(const Rounder<float>& rounder,
                                             const float (&values)[kLargestBlock], int size,
                                             float factor, Rounded& total, int64_t& live) {
  Rounder<float>::Counts<float> counts;
  float squares = 0;
  int nonzero = 0;
#pragma unroll
  for (int i = 0; i < kLargestBlock; ++i) {
    if (i == SpanValues::kHalf && i == size) break;
    const float error = rounder.Round<kHasOneScale>(values[i], factor, counts);
    squares += error * error;
    nonzero += values[i] > 0;
  }
  live += nonzero;
  total.Add(counts, squares, factor);
}

template <class T>
__device__ __forceinline__ void RoundValues(const Rounder<T>& rounder, const SpanValues& span,
                                            Rounded& total, int64_t& live) {
  RoundBlock(rounder, span.size(), [&](int i) { return static_cast<T>(span(i)); }, total);
#pragma unroll 1
  for (int i = 0; i < span.size(); ++i) live += span(i) > 0;
}

__device__ __forceinline__ void RoundTiles(const Input& input, const Scaling& scaling,
                                           double largest, uint32_t tile, uint32_t tiles,
                                           RoundState& state) {
  Rounded total;
  int64_t live = 0;  // finite, and not zero before rounding
  if (FitsFloat(input.dtype, scaling, largest)) {
    const Rounder<float> rounder(scaling, largest);
    VisitSpans(input, scaling, tile, tiles, [&](const SpanValues& span) {
      if (!span.IsInVectors()) return RoundValues(rounder, span, total, live);
      float values[kLargestBlock] = {};
      const float factor = rounder.Factor(span.Load(values));
      if (rounder.HasOneScale()) {
        RoundVectors<true>(rounder, values, span.size(), factor, total, live);
      } else {
        RoundVectors<false>(rounder, values, span.size(), factor, total, live);
      }
    });
  } else {
    const Rounder<double> rounder(scaling, largest);
    VisitSpans(input, scaling, tile, tiles,
               [&](const SpanValues& span) { RoundValues(rounder, span, total, live); });
  }
  const int64_t counts[] = {total.clipped, live - total.nonzero, total.nonzero - total.normal};
#pragma unroll
  for (int i = 0; i < kMinKey - kOverflow; ++i) {
    unsigned long long count = counts[i];
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      count += __shfl_xor_sync(0xffffffff, count, distance);
    }
    if (threadIdx.x % kWarpSize == 0 && count) atomicAdd(&state.counts[i], count);
  }
  DepositSum(total.error_squares, state.error_squares);
}

// Adds some tiles of the batch's tensor `index` to its record, and leaves the state at zero.
template <bool kFindsLargest>
__device__ __forceinline__ void RoundSegment(const RoundBatch& batch, int index, uint32_t tile,
                                             uint32_t tiles, RoundState& state) {
  const Input& input = batch.tensors[index].input;
  auto* record = reinterpret_cast<unsigned long long*>(state.records) +
                 (batch.first_record + index) * kRecordWidth;
  if constexpr (kFindsLargest) {
    FindLargest(input, tile, tiles, state);
  } else {
    const double largest = MagnitudeValue(input.dtype, record[kMaxKey]);
    if (largest == 0 && batch.scaling.NeedsTensorLargest()) return;
    RoundTiles(input, batch.scaling, largest, tile, tiles, state);
  }
  __syncthreads();  // the segment's sums are whole
  if (threadIdx.x == 0) {
    if constexpr (kFindsLargest) {
      unsigned long long key = 0;
      WithFormat(input.dtype,
                 [&](auto format) { key = Narrowed<decltype(format)>(state.largest); });
      atomicMax(record + kMaxKey, key);
    } else {
      for (int i = 0; i < kMinKey - kOverflow; ++i) {
        atomicAdd(record + kOverflow + i, state.counts[i]);
      }
      atomicAdd(reinterpret_cast<double*>(record + kErrorSquares), state.error_squares);
    }
    state = {{}, 0, 0, state.records};
  }
  __syncthreads();  // and they are zero again
}

template <bool kFindsLargest>
__device__ __forceinline__ void RoundBatchShare(const RoundBatch& batch, RoundState& state) {
  if (threadIdx.x == 0) {
    const RingState* ring = batch.ring;
    const bool is_due = IsDue(ring, ring ? ring->every : 1, batch.run, batch.follows_end) &&
                        !(batch.enabled && *batch.enabled == 0);
    state = {{}, 0, 0, !is_due ? nullptr : ring ? ring->scratch : batch.records};
  }
  __syncthreads();  // the orders are known
  if (!state.records) return;

  uint32_t tile = uint64_t{batch.tile_count} * blockIdx.x / gridDim.x;
  const uint32_t end = uint64_t{batch.tile_count} * (blockIdx.x + 1) / gridDim.x;
  for (int index = TensorAt(batch, tile); tile < end; ++index) {
    const uint32_t first = batch.tensors[index].first_tile;
    const uint32_t tiles = Lesser(batch.tensors[index + 1].first_tile, end) - tile;
    if (tiles == 0) continue;
    RoundSegment<kFindsLargest>(batch, index, tile - first, tiles, state);
    tile += tiles;
  }
}

}  // namespace probe::cuda
