// probe._lib._core: scanning host arrays, the rings, and packing records.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "cpu/scan.h"
#include "python/arrays.h"
#include "python/helpers.h"
#include "python/operands.h"
#include "python/ring_bindings.h"
#include "storage/packing.h"

namespace py = pybind11;

namespace probe {
namespace {

cpu::Kernel KernelNamed(const std::string& name) {
  for (const cpu::InstructionSet& set : cpu::SupportedInstructionSets()) {
    if (name == set.name) return set.kernel;
  }
  throw py::value_error("this processor cannot run the " + name + " kernel");
}

Int64Array Scan(const std::vector<py::array>& arrays, const std::vector<int>& dtypes,
                const TargetWords& limits, int threads, const std::string& instruction_set) {
  std::vector<Input> inputs;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const auto dtype = static_cast<DType>(dtypes.at(i));
    if (!(arrays[i].flags() & py::array::c_style) || dtypes[i] < 0 || dtypes[i] >= kDTypes ||
        arrays[i].itemsize() != BytesPerValue(dtype)) {
      throw py::value_error("arrays must be contiguous and of the stated dtypes");
    }
    const uint32_t row = arrays[i].ndim() ? RowOf(arrays[i].shape(arrays[i].ndim() - 1)) : 0;
    inputs.push_back({arrays[i].data(), arrays[i].size(), dtype, row});
  }
  const cpu::Kernel kernel = KernelNamed(instruction_set);
  Int64Array records({inputs.size(), size_t{kRecordWidth}});
  int64_t* out = records.mutable_data();
  {
    py::gil_scoped_release released;
    Helpers helpers;
    cpu::Scan(inputs, TargetOf(limits), out, helpers.PoolOf(threads), kernel);
  }
  return records;
}

// Step i is rows[begins[i]:ends[i]], and goes at `first_position` + i.
void AddSteps(storage::Packer& packer, int64_t first_position, const Int64Array& rows,
              const Int64Array& series, const std::vector<int64_t>& begins,
              const std::vector<int64_t>& ends) {
  if (rows.ndim() != 2 || rows.shape(1) != kRecordWidth || series.size() != rows.shape(0)) {
    throw py::value_error("each row must be a record, and have a series");
  }
  const int64_t *data = rows.data(), *numbers = series.data();
  const int64_t count = rows.shape(0);
  py::gil_scoped_release released;
  for (size_t i = 0; i < begins.size(); ++i) {
    if (begins[i] < 0 || begins[i] > ends.at(i) || ends[i] > count) {
      throw std::out_of_range("a step lies outside the rows");
    }
    packer.AddStep(first_position + i, data + begins[i] * kRecordWidth, numbers + begins[i],
                   ends[i] - begins[i]);
  }
}

py::list Take(storage::Packer& packer) {
  py::list segments;
  for (const std::string& segment : packer.Take()) segments.append(py::bytes(segment));
  return segments;
}

// Segment i is of a chunk with the steps from edges[i] to edges[i + 1].
py::tuple Unpack(const std::vector<std::string_view>& segments, const Int64Array& edges,
                 int version, int64_t infinity) {
  const int64_t *edge = edges.data(), *end = edge + edges.size();
  if (edge + segments.size() + 1 != end || *edge || !std::is_sorted(edge, end)) {
    throw py::index_error("the edges must rise from 0, and enclose each segment");
  }
  storage::Columns columns(0);
  {
    py::gil_scoped_release released;
    columns = storage::Columns(end[-1]);
    size_t bytes = 0;
    for (const std::string_view segment : segments) bytes += segment.size();
    columns.counts.reserve(bytes / 2);  // about what real records need
    for (size_t i = 0; i < segments.size(); ++i) {
      if (!storage::Unpack(segments[i], {version, edge[i], edge[i + 1], infinity}, columns)) {
        throw std::invalid_argument("a segment is malformed");
      }
    }
  }
  return py::make_tuple(Adopt(std::move(columns.present)), Adopt(std::move(columns.fields)),
                        Adopt(std::move(columns.first_bin)), Adopt(std::move(columns.bins)),
                        Adopt(std::move(columns.counts)));
}

// Adds step i's histogram, moved up by shifts[i] bins, to sums[rows[i]]; to none if that is < 0.
void AddHistograms(const ByteArray& first_bin, const ByteArray& bins, const Int64Array& counts,
                   const Int64Array& rows, const Int64Array& shifts, Int64Array& sums) {
  const int64_t steps = bins.size(), row_count = sums.size() / kBins;
  if (first_bin.size() != steps || rows.size() != steps || shifts.size() != steps) {
    throw py::value_error("each step must have a row and a shift");
  }
  const uint8_t *first = first_bin.data(), *length = bins.data();
  const int64_t *at = counts.data(), *end = at + counts.size();
  const int64_t *row = rows.data(), *shift = shifts.data();
  int64_t* out = sums.mutable_data();
  py::gil_scoped_release released;
  for (int64_t i = 0; i < steps; at += length[i++]) {
    if (row[i] >= row_count || length[i] > end - at) throw std::out_of_range("a step lies outside");
    if (row[i] >= 0) storage::AddCounts(at, first[i] + shift[i], length[i], out + row[i] * kBins);
  }
}

}  // namespace
}  // namespace probe

PYBIND11_MODULE(_core, module) {
  using namespace probe;
  module.def("scan", Scan);
  module.def("active_instruction_set", [] { return cpu::ActiveInstructionSet().name; });
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const cpu::InstructionSet& set : cpu::SupportedInstructionSets())
      names.push_back(set.name);
    return names;
  });
  py::class_<storage::Packer>(module, "Packer", py::module_local())
      .def(py::init())
      .def("add_steps", AddSteps)
      .def("take", Take);
  module.def("unpack", Unpack);
  module.def("add_histograms", AddHistograms);
  BindRing(module);
}
