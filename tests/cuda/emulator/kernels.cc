// The shipped kernels, compiled unchanged for the host.
#include "kernels.h"

#include "builtins.h"
// After the built-ins that it needs.
#include "cuda/kernels.cu"

namespace emulator {
namespace {

template <class Argument, void (*Function)(Argument)>
std::function<void()> Bind(const void* argument) {
  return [copy = *static_cast<const Argument*>(argument)] { Function(copy); };
}

}  // namespace

Kernel FindKernel(const std::string& name) {
  using namespace probe::cuda;
  if (name == "probe_scan") return Bind<Batch, probe_scan>;
  if (name == "probe_largest") return Bind<RoundBatch, probe_largest>;
  if (name == "probe_round") return Bind<RoundBatch, probe_round>;
  if (name == "probe_keep") return Bind<KeepBatch, probe_keep>;
  if (name == "probe_gather") return Bind<Gather, probe_gather>;
  return nullptr;
}

}  // namespace emulator
