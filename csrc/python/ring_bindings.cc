#include "python/ring_bindings.h"

#include <pybind11/stl.h>

#include "python/arrays.h"
#include "python/helpers.h"
#include "python/operands.h"
#include "ring/host_ring.h"
#include "ring/site.h"

#ifdef PROBE_WITH_CUDA
#include "cuda/ring.h"
#endif

namespace py = pybind11;

namespace probe {
namespace {

using ring::Ring;
using ring::Site;

std::shared_ptr<Ring> NewRing(bool on_gpu) {
  if (!on_gpu) return ring::NewHostRing();
#ifdef PROBE_WITH_CUDA
  return cuda::NewRing();
#else
  throw std::runtime_error("it was built without a GPU kernel");
#endif
}

void Open(Ring& ring, const TargetWords& limits, int64_t every, int64_t capacity, bool is_drained) {
  ring.Open(TargetOf(limits), every, capacity, is_drained);
}

py::tuple Take(Ring& ring) {
  ring::Rows taken = ring.Take();
  return py::make_tuple(Adopt(std::move(taken.rows)), Adopt(std::move(taken.tags)),
                        taken.lost_before);
}

std::unique_ptr<Site> NewSite(std::shared_ptr<Ring> ring, int first_tag, int tensors, int run,
                              bool ends_step, bool follows_end, bool is_fleeting, int64_t id,
                              int part) {
  const ring::Layout layout{first_tag, tensors, run, ends_step, follows_end, part};
  if (id != ring::kNoSite) return std::make_unique<Site>(std::move(ring), layout, id);
  return std::make_unique<Site>(std::move(ring), layout, is_fleeting);
}

void RecordOnHost(int64_t site, const Operands& operands, int threads) {
  Helpers helpers;
  ring::Record(site, InputsOf(operands), nullptr, {false, nullptr, helpers.PoolOf(threads)});
}

}  // namespace

void BindRing(py::module_& module) {
  using ReleaseGil = py::call_guard<py::gil_scoped_release>;
  py::class_<Ring, std::shared_ptr<Ring>>(module, "Ring", py::module_local())
      .def(py::init(&NewRing), py::arg("on_gpu"))
      .def("open", Open, py::arg("limits"), py::arg("every"), py::arg("capacity"),
           py::arg("is_drained") = false, ReleaseGil())
      .def("start", &Ring::Start, py::arg("ordinal"), ReleaseGil())
      .def("set_step", &Ring::SetStep, ReleaseGil())
      .def("unread", &Ring::Unread)
      .def("take", Take)
      .def("close", &Ring::Close, ReleaseGil())
      .def("release", &Ring::Release, ReleaseGil())
      .def("take_complaint", &Ring::TakeComplaint);
  py::class_<Site>(module, "Site", py::module_local())
      .def(py::init(&NewSite), py::arg("ring"), py::arg("first_tag"), py::arg("tensors"),
           py::arg("run"), py::arg("ends_step"), py::arg("follows_end") = false,
           py::arg("is_fleeting") = false, py::arg("id") = ring::kNoSite, py::arg("part") = 0)
      .def_property_readonly("id", &Site::id)
      .def("set_run", &Site::SetRun);
  module.def("record", RecordOnHost, ReleaseGil(), py::arg("site"), py::arg("operands"),
             py::arg("threads"));
}

}  // namespace probe
