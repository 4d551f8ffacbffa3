// probe._lib._cuda: the CUDA kernels, for probe/_scan/device.py and bench/gpu.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>

#include "cuda/arrays.h"
#include "cuda/fatbin.h"
#include "cuda/scan.h"
#include "python/operands.h"
#include "ring/site.h"

namespace py = pybind11;

namespace probe::cuda {
namespace {

// `view` is a probe._scan.device_view.View.
Array ArrayOf(py::handle view) {
  Array array{view.attr("label").cast<std::string>(),
              reinterpret_cast<const char*>(view.attr("address").cast<uintptr_t>()),
              DTypeOf(view.attr("dtype").cast<int>()),
              {},
              std::nullopt};
  const auto shape = view.attr("shape").cast<std::vector<int64_t>>();
  const auto strides = view.attr("strides").cast<std::vector<int64_t>>();
  if (shape.size() != strides.size()) {
    throw py::value_error(array.label + " has a shape and strides of different lengths");
  }
  int64_t size = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] < 0 || __builtin_mul_overflow(size, shape[i], &size)) {
      throw py::value_error(array.label + " has an impossible shape");
    }
    array.axes.push_back({shape[i], strides[i]});
  }
  if (const auto stream = view.attr("stream").cast<std::optional<uintptr_t>>()) {
    array.stream = reinterpret_cast<void*>(*stream);
  }
  return array;
}

py::array_t<int64_t> ScanViews(const py::list& views, const TargetWords& limits) {
  std::vector<Array> arrays;
  for (py::handle view : views) arrays.push_back(ArrayOf(view));
  py::array_t<int64_t> records({arrays.size(), size_t{kRecordWidth}});
  int64_t* destination = records.mutable_data();
  {
    const py::gil_scoped_release release;
    ScanArrays(arrays, TargetOf(limits), destination);
  }
  return records;
}

void ThrowIfAny(const std::string& error) {
  if (!error.empty()) throw std::runtime_error(error);
}

void Enqueue(const Operands& tensors, const TargetWords& limits, uintptr_t records,
             uintptr_t stream, uintptr_t enabled) {
  ThrowIfAny(Scan(InputsOf(tensors), TargetOf(limits), At<int64_t>(enabled), At<int64_t>(records),
                  At<void>(stream)));
}

ring::Executor On(uintptr_t stream) { return {true, At<void>(stream), {}}; }

// These are ring/site.h's, with no framework.

void Record(int64_t site, const Operands& operands, uintptr_t stream, uintptr_t padding) {
  ring::Record(site, InputsOf(operands), At<double>(padding), On(stream));
}

void Measure(int64_t site, const Operands& operands, size_t tensors, uintptr_t peaks,
             uintptr_t stream) {
  ThrowIfAny(
      ring::Measure(site, InputsOf(operands), nullptr, tensors, At<double>(peaks), On(stream)));
}

void KeepBefore(int64_t site, const Operands& updated, uintptr_t kept, uintptr_t stream) {
  ring::KeepBefore(site, InputsOf(updated), At<float>(kept), On(stream));
}

void RecordAfter(int64_t site, const Operands& variables, size_t updated, uintptr_t kept,
                 uintptr_t stream) {
  ring::RecordAfter(site, InputsOf(variables), updated, At<float>(kept), On(stream));
}

}  // namespace
}  // namespace probe::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace probe::cuda;
  using ReleaseGil = py::call_guard<py::gil_scoped_release>;
  module.attr("BUILD") = std::string(kFatbinDescription);
  module.def("scan", &ScanViews, "The records of a list of views.");
  module.def("self_test", &SelfTest, ReleaseGil(), "Checks the first GPU and describes it.");
  module.def("enqueue", &Enqueue, ReleaseGil(), py::arg("tensors"), py::arg("limits"),
             py::arg("records"), py::arg("stream"), py::arg("enabled") = 0,
             "Queues a scan of (address, size, dtype) triples.");
  module.def("record", &Record, ReleaseGil(), py::arg("site"), py::arg("operands"),
             py::arg("stream"), py::arg("padding") = 0);
  module.def("measure", &Measure, ReleaseGil());
  module.def("keep_before", &KeepBefore, ReleaseGil());
  module.def("record_after", &RecordAfter, ReleaseGil());
}
