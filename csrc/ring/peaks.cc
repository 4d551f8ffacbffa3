#include "ring/peaks.h"

#include <algorithm>

#ifdef PROBE_WITH_CUDA
#include "cuda/scan.h"
#endif

namespace probe::ring {
namespace {

uint64_t PeakOf(const int64_t* record, DType dtype) {
  if (record[kNans] || record[kInfs]) return Float64::kInfinity;
  switch (dtype) {
    case DType::kFloat16:
      return Widened<Float16>(record[kMaxKey]);
    case DType::kBFloat16:
      return Widened<BFloat16>(record[kMaxKey]);
    case DType::kFloat32:
      return Widened<Float32>(record[kMaxKey]);
    default:
      return record[kMaxKey];
  }
}

}  // namespace

void FindPeaks(const std::vector<Input>& tensors, double* peaks, const Executor& executor) {
#ifdef PROBE_WITH_CUDA
  if (executor.is_gpu) return cuda::FindPeaks(tensors, peaks, executor.stream);
#endif
  std::vector<int64_t> records(tensors.size() * kRecordWidth);
  cpu::Scan(tensors, kNoLimits, records.data(), executor.pool);
  WritePeaks(tensors, records.data(), peaks);
}

void WritePeaks(const std::vector<Input>& tensors, const int64_t* records, double* peaks) {
  uint64_t peak = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    peak = std::max(peak, PeakOf(records + i * kRecordWidth, tensors[i].dtype));
  }
  std::fill_n(peaks, kPeakSlots, BitCast<double>(peak));
}

}  // namespace probe::ring
