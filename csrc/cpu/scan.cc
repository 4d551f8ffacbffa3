#include "cpu/scan.h"

#include <algorithm>
#include <cfenv>
#include <mutex>

namespace probe::cpu {
namespace {

// TensorFlow's and XLA's threads flush subnormals to zero.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&theirs_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&theirs_); }

 private:
  std::fenv_t theirs_;
};

// Completes the records of a plain scan, which has found each tensor's largest value.
void Round(const std::vector<Input>& inputs, const Scaling& scaling, int64_t* records,
           const Pool& pool, Kernel kernel) {
  for (int64_t* record = records; record < records + inputs.size() * kRecordWidth;
       record += kRecordWidth) {
    record[kUnderflow] = record[kSize] - record[kZeros] - record[kNans] - record[kInfs];
  }
  std::mutex merging;
  Share(inputs, pool, [&](size_t i, int64_t first, int64_t last) {
    int64_t* record = records + i * kRecordWidth;
    if (!record[kMaxKey]) return;
    const Blocks blocks(inputs[i], scaling);
    const bool is_finite = !record[kNans] && !record[kInfs];
    const double largest = MagnitudeValue(inputs[i].dtype, record[kMaxKey]);
    const RoundingTask task{inputs[i],          scaling, largest, is_finite, blocks.Before(first),
                            blocks.Before(last)};
    if (task.first >= task.last) return;
    const DefaultArithmetic arithmetic;
    const Rounded rounded = kernel.round(task);
    const std::lock_guard lock(merging);
    record[kOverflow] += rounded.clipped;
    record[kUnderflow] -= rounded.nonzero;
    record[kSubnormal] += rounded.nonzero - rounded.normal;
    AddSquares(record[kErrorSquares], rounded.error_squares);
  });
}

}  // namespace

void Scan(const std::vector<Input>& inputs, const Target& target, int64_t* records,
          const Pool& pool, Kernel kernel) {
  std::fill_n(records, inputs.size() * kRecordWidth, 0);
  std::mutex merging;
  Share(inputs, pool, [&](size_t i, int64_t first, int64_t last) {
    const Input& input = inputs[i];
    const Thresholds& thresholds = target.by_dtype[static_cast<int>(input.dtype)];
    int64_t* record = records + i * kRecordWidth;
    if (last - first == input.size) return kernel.scan(input, thresholds, record);
    const char* data = static_cast<const char*>(input.data) + first * BytesPerValue(input.dtype);
    int64_t part[kRecordWidth] = {};
    kernel.scan({data, last - first, input.dtype}, thresholds, part);
    const std::lock_guard lock(merging);
    Merge(record, part);
  });
  if (target.IsScaled()) Round(inputs, target.scaling, records, pool, kernel);
}

}  // namespace probe::cpu
