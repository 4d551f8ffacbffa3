#include "cpu/scan.h"

#include <algorithm>
#include <mutex>

namespace probe::cpu {

void Scan(const std::vector<Input>& inputs, const Limits& limits, int64_t* records,
          const Pool& pool, Kernel kernel) {
  std::fill_n(records, inputs.size() * kRecordWidth, 0);
  std::mutex merging;
  Share(inputs, pool, [&](size_t i, int64_t first, int64_t last) {
    const Input& input = inputs[i];
    const Thresholds& thresholds = limits.by_dtype[static_cast<int>(input.dtype)];
    int64_t* record = records + i * kRecordWidth;
    if (last - first == input.size) return kernel(input, thresholds, record);
    const char* data = static_cast<const char*>(input.data) + first * BytesPerValue(input.dtype);
    int64_t part[kRecordWidth] = {};
    kernel({data, last - first, input.dtype}, thresholds, part);
    const std::lock_guard lock(merging);
    Merge(record, part);
  });
}

}  // namespace probe::cpu
