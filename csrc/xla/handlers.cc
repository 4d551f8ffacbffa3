// XLA custom-call handlers. They link no TensorFlow, so one binary serves several versions, and
// JAX.
//
// Operands: an s64 `enabled`, then the tensors. Attribute: `limits`. Result: s64[n, kRecordWidth].
#include "cpu/scan.h"
#include "xla/ffi/api/ffi.h"

#ifdef PROBE_WITH_CUDA
#include "cuda/scan.h"
#endif

#define PROBE_EXPORT extern "C" __attribute__((visibility("default")))

namespace probe {
namespace {

namespace ffi = xla::ffi;
using Enabled = ffi::Buffer<ffi::S64>;
using Words = ffi::Span<const int64_t>;
using Records = ffi::ResultBuffer<ffi::S64>;

ffi::Error ReadInputs(const ffi::RemainingArgs& tensors, Words limits, Records& records,
                      std::vector<Input>& inputs) {
  if (limits.size() != kLimitWords || records->element_count() != tensors.size() * kRecordWidth) {
    return ffi::Error::InvalidArgument("probe: the limits or the result have the wrong size");
  }
  inputs.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    auto tensor = tensors.get<ffi::AnyBuffer>(i);
    if (tensor.has_error()) return tensor.error();
    DType dtype;
    switch (tensor->element_type()) {
      case ffi::F16:
        dtype = DType::kFloat16;
        break;
      case ffi::BF16:
        dtype = DType::kBFloat16;
        break;
      case ffi::F32:
        dtype = DType::kFloat32;
        break;
      case ffi::F64:
        dtype = DType::kFloat64;
        break;
      default:
        return ffi::Error::InvalidArgument("probe: tensor " + std::to_string(i) +
                                           " is not float16, bfloat16, float32 or float64");
    }
    inputs.push_back(
        {tensor->untyped_data(), static_cast<int64_t>(tensor->element_count()), dtype});
  }
  return ffi::Error::Success();
}

ffi::Error ScanOnHost(ffi::ThreadPool pool, Enabled enabled, ffi::RemainingArgs tensors,
                      Words limits, Records records) {
  if (!*enabled.typed_data()) return ffi::Error::Success();
  std::vector<Input> inputs;
  if (ffi::Error error = ReadInputs(tensors, limits, records, inputs); error.failure())
    return error;
  const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
  cpu::Scan(inputs, LimitsFromWords(limits.begin()), records->typed_data(),
            {static_cast<int>(pool.num_threads()), schedule});
  return ffi::Error::Success();
}

#ifdef PROBE_WITH_CUDA
ffi::Error ScanOnCuda(void* stream, Enabled enabled, ffi::RemainingArgs tensors, Words limits,
                      Records records) {
  std::vector<Input> inputs;
  if (ffi::Error error = ReadInputs(tensors, limits, records, inputs); error.failure())
    return error;
  const std::string error = cuda::Scan(inputs, LimitsFromWords(limits.begin()),
                                       enabled.typed_data(), records->typed_data(), stream);
  return error.empty() ? ffi::Error::Success() : ffi::Error::Internal("probe: " + error);
}
#endif

template <class Context>
auto Signature() {
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .template Arg<Enabled>()
      .RemainingArgs()
      .template Attr<Words>("limits")
      .template Ret<ffi::Buffer<ffi::S64>>();
}

// Returns an empty string, or XLA's reason for refusing.
std::string Register(XLA_FFI_Api* api, const char* name, const char* platform,
                     XLA_FFI_Handler* handler) {
  XLA_FFI_Error* error = ffi::Ffi::RegisterStaticHandler(api, name, platform, handler);
  if (!error) return "";
  std::string message = ffi::internal::GetErrorMessage(api, error);
  ffi::internal::DestroyError(api, error);
  return message;
}

}  // namespace

PROBE_EXPORT XLA_FFI_Error* ProbeScanHost(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(ProbeScanHost, ScanOnHost, Signature<ffi::ThreadPool>());

#ifdef PROBE_WITH_CUDA
PROBE_EXPORT XLA_FFI_Error* ProbeScanCuda(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(ProbeScanCuda, ScanOnCuda, Signature<ffi::PlatformStream<void*>>());
#endif

// Registers every handler that was built, under `name`. Returns "" or what went wrong.
PROBE_EXPORT const char* ProbeRegister(XLA_FFI_Api* api, const char* name) {
  static std::string error;
  error = Register(api, name, "Host", ProbeScanHost);
#ifdef PROBE_WITH_CUDA
  if (error.empty()) error = Register(api, name, "CUDA", ProbeScanCuda);
#endif
  return error.c_str();
}

}  // namespace probe
