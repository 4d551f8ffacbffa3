#include "cuda/arrays.h"

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>

#include "core/classify.h"
#include "cuda/module.h"
#include "cuda/scan.h"

namespace probe::cuda {
namespace {

// Small, because TensorFlow and JAX reserve nearly all of a GPU's memory for themselves.
constexpr int64_t kScratchBytes = 16 << 20;

class DeviceBuffer {
 public:
  explicit DeviceBuffer(size_t bytes) { PROBE_CU(cuMemAlloc, &address_, bytes); }
  DeviceBuffer(const DeviceBuffer&) = delete;
  // Fails only after an error that is already on its way to the caller.
  ~DeviceBuffer() { Driver::Get().cuMemFree(address_); }

  CUdeviceptr address() const { return address_; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(address_);
  }

 private:
  CUdeviceptr address_;
};

class PrimaryContext {
 public:
  explicit PrimaryContext(int ordinal) {
    PROBE_CU(cuDeviceGet, &device_, ordinal);
    PROBE_CU(cuDevicePrimaryCtxRetain, &context_, device_);
  }
  PrimaryContext(const PrimaryContext&) = delete;
  ~PrimaryContext() { Driver::Get().cuDevicePrimaryCtxRelease(device_); }

  CUcontext get() const { return context_; }

 private:
  CUdevice device_;
  CUcontext context_;
};

int64_t SizeOf(const Array& array) {
  int64_t size = 1;
  for (const Axis& axis : array.axes) size *= axis.length;
  return size;
}

// Lists the axes from the fastest on, and joins those that it can. Unless it `keeps_order`, as
// blocks need, it walks memory forwards, so that transposed and reversed arrays come out
// contiguous.
Array InReadingOrder(Array array, bool keeps_order) {
  std::vector<Axis> axes;
  for (Axis axis : array.axes) {
    if (axis.stride < 0 && !keeps_order) {
      array.data += (axis.length - 1) * axis.stride;
      axis.stride = -axis.stride;
    }
    if (axis.length > 1) axes.push_back(axis);
  }
  if (keeps_order) {
    std::reverse(axes.begin(), axes.end());
  } else {
    std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.stride < b.stride; });
  }
  array.axes.clear();
  for (const Axis& axis : axes) {
    if (!array.axes.empty() && array.axes.back().stride * array.axes.back().length == axis.stride) {
      array.axes.back().length *= axis.length;
    } else {
      array.axes.push_back(axis);
    }
  }
  return array;
}

bool IsContiguous(const Array& ordered) {
  return ordered.axes.empty() ||
         (ordered.axes.size() == 1 && ordered.axes[0].stride == BytesPerValue(ordered.dtype));
}

// Memory from a pool belongs to a GPU but to no context, and gets that GPU's primary one.
CUcontext ContextOf(const Array& array, std::map<int, PrimaryContext>& primary_contexts) {
  CUcontext context = nullptr;
  unsigned memory_type = 0;
  int ordinal = 0;
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_CONTEXT,
                                      CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void* values[] = {&context, &memory_type, &ordinal};
  PROBE_CU(cuPointerGetAttributes, 3, attributes, values,
           reinterpret_cast<CUdeviceptr>(array.data));
  if (memory_type == 0) {
    throw std::runtime_error(array.label + " says it is on a GPU, but CUDA does not know its " +
                             "memory. Has it been freed?");
  }
  return context ? context : primary_contexts.try_emplace(ordinal, ordinal).first->second.get();
}

// Scans on the current context's default stream, and waits.
std::vector<int64_t> ScanToHost(const std::vector<Input>& inputs, const Target& target) {
  std::vector<int64_t> records(inputs.size() * kRecordWidth);
  if (inputs.empty()) return records;
  const DeviceBuffer buffer(records.size() * sizeof(int64_t));
  const std::string error = Scan(inputs, target, nullptr, buffer.as<int64_t>(), nullptr);
  if (!error.empty()) throw std::runtime_error(error);
  PROBE_CU(cuMemcpyDtoH, records.data(), buffer.address(), records.size() * sizeof(int64_t));
  return records;
}

// Packs and scans a piece at a time, or all at once if the scale depends on the whole.
void ScanWithGaps(CUcontext context, const Array& array, uint32_t row, const Target& target,
                  int64_t* record) {
  const int width = BytesPerValue(array.dtype);
  const int64_t size = SizeOf(array),
                piece = target.IsScaled() ? size : std::min(size, kScratchBytes / width);
  const DeviceBuffer scratch(piece * width);
  // Every axis left has two values or more, so a 64-bit size cannot have more than kMaxAxes.
  Gather gather{array.data, scratch.as<char>(), 0, 0, width, static_cast<int>(array.axes.size()),
                {}};
  std::copy(array.axes.begin(), array.axes.end(), gather.axes);
  for (; gather.first < size; gather.first += piece) {
    gather.count = std::min(piece, size - gather.first);
    const unsigned blocks = (gather.count + kGatherThreads - 1) / kGatherThreads;
    Launch(ModuleIn(context).gather, blocks, kGatherThreads, nullptr, gather);
    Merge(record,
          ScanToHost({{gather.destination, gather.count, array.dtype, row}}, target).data());
  }
}

void ScanInContext(CUcontext context, const std::vector<Array>& arrays,
                   const std::vector<size_t>& indices, const Target& target, int64_t* records) {
  const ContextScope scope(context);
  const RelaxedCaptureScope relaxed;  // another thread may be capturing a graph
  std::set<std::optional<void*>> producers;
  for (size_t index : indices) producers.insert(arrays[index].stream);
  for (const auto& stream : producers) {
    if (stream) {
      PROBE_CU(cuStreamSynchronize, static_cast<CUstream>(*stream));
    } else {
      Check(Driver::Get().cuCtxSynchronize(), "cuCtxSynchronize");
    }
  }

  std::vector<Input> inputs;
  std::vector<int64_t*> destinations;
  for (size_t index : indices) {
    const bool has_blocks = target.IsScaled() && target.scaling.rule != ScaleRule::kTensorLargest;
    const uint32_t row = arrays[index].axes.empty() ? 0 : RowOf(arrays[index].axes.back().length);
    const Array array = InReadingOrder(arrays[index], has_blocks);
    int64_t* record = records + index * kRecordWidth;
    if (IsContiguous(array)) {
      inputs.push_back({array.data, SizeOf(array), array.dtype, row});
      destinations.push_back(record);
    } else {
      ScanWithGaps(context, array, row, target, record);
    }
  }
  const std::vector<int64_t> scanned = ScanToHost(inputs, target);
  for (size_t i = 0; i < inputs.size(); ++i) Merge(destinations[i], &scanned[i * kRecordWidth]);
}

}  // namespace

void ScanArrays(const std::vector<Array>& arrays, const Target& target, int64_t* records) {
  std::fill_n(records, arrays.size() * kRecordWidth, 0);
  std::map<int, PrimaryContext> primary_contexts;
  std::map<CUcontext, std::vector<size_t>> by_context;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (SizeOf(arrays[i]) > 0) by_context[ContextOf(arrays[i], primary_contexts)].push_back(i);
  }
  for (const auto& [context, indices] : by_context) {
    ScanInContext(context, arrays, indices, target, records);
  }
}

std::string SelfTest() {
  constexpr int kCount = 1001;
  constexpr uint32_t kOne = Float32::kBias << Float32::kMantissaBits;
  const PrimaryContext context(0);
  const ContextScope scope(context.get());
  const DeviceBuffer ones(kCount * sizeof(kOne));
  PROBE_CU(cuMemsetD32Async, ones.address(), kOne, kCount, nullptr);

  Limits limits{};
  limits.by_dtype[static_cast<int>(DType::kFloat32)] = {1, 1, kOne};
  const auto record = ScanToHost({{ones.as<char>(), kCount, DType::kFloat32}}, limits);
  if (record[BinOf<Float32>(kOne)] != kCount || record[kOverflow] != kCount ||
      record[kMaxKey] != kOne) {
    throw std::runtime_error("the kernel miscounted on " + DescribeDevice() +
                             ". Please report this, with the output of `python -m bench.gpu`");
  }
  return DescribeDevice() + ", driver for CUDA " + VersionText(Driver::Get().version);
}

}  // namespace probe::cuda
