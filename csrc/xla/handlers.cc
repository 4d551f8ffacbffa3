// XLA custom-call handlers, which do what the op does. They link no framework, so one binary serves
// several versions of TensorFlow and of JAX. XLA orders calls only by their data, so each takes the
// result of the one before.
//
// ProbeRecord* is TensorFlow's. Operands: a turn, then the site's operands (ring/site.h), then the
// f64 padding of each tensor if the attribute `padded` is 1. The result must alias the turn.
// With the attribute `measured`, the result is instead the peaks (core/peaks.h) of so many tensors.
//
// ProbeWrite* is JAX's, where one program runs on many devices. Operands: a turn, then the site's.
// A turn, like the result, is a token or any array. Each device has a site of its own, `site` plus
// its ordinal. `counted` has a row for each part of the program, with a '0' for each operand whose
// values another part counts.
#include "core/peaks.h"
#include "ring/site.h"
#include "xla/ffi/api/ffi.h"

#define PROBE_EXPORT extern "C" __attribute__((visibility("default")))

namespace probe {
namespace {

namespace ffi = xla::ffi;
using Result = ffi::Result<ffi::AnyBuffer>;

std::optional<DType> DTypeOf(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F16:
      return DType::kFloat16;
    case ffi::BF16:
      return DType::kBFloat16;
    case ffi::F32:
      return DType::kFloat32;
    case ffi::F64:
      return DType::kFloat64;
    default:
      return std::nullopt;
  }
}

ffi::Error ReadOperands(const ffi::RemainingArgs& arguments, std::vector<Input>& operands) {
  operands.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    auto buffer = arguments.get<ffi::AnyBuffer>(i);
    if (buffer.has_error()) return buffer.error();
    const std::optional<DType> dtype = DTypeOf(*buffer);
    if (!dtype) {
      return ffi::Error::InvalidArgument("probe: operand " + std::to_string(i) +
                                         " is not float16, bfloat16, float32 or float64");
    }
    const auto axes = buffer->dimensions();
    operands.push_back({buffer->untyped_data(), static_cast<int64_t>(buffer->element_count()),
                        *dtype, axes.size() ? RowOf(axes.back()) : 0});
  }
  return ffi::Error::Success();
}

ffi::Error Record(const ring::Executor& executor, const ffi::RemainingArgs& arguments,
                  const ffi::Dictionary& attributes, Result result) {
  const auto attribute = [&](std::string_view name) {
    const auto found = attributes.get<int64_t>(name);
    return found.has_value() ? *found : 0;
  };
  const int64_t site = attribute("site"), padded = attribute("padded");
  const int64_t measured = attribute("measured");
  std::vector<Input> operands;
  if (ffi::Error error = ReadOperands(arguments, operands); error.failure()) return error;
  const double* padding = nullptr;
  if (padded && !operands.empty()) {
    padding = static_cast<const double*>(operands.back().data);
    operands.pop_back();
  }
  if (!measured) {
    ring::Record(site, std::move(operands), padding, executor);
    return ffi::Error::Success();
  }
  if (result->element_type() != ffi::F64 || result->element_count() != kPeakSlots) {
    return ffi::Error::InvalidArgument("probe: the result does not fit the peaks");
  }
  auto* peaks = static_cast<double*>(result->untyped_data());
  const std::string error = ring::Measure(site, operands, padding, measured, peaks, executor);
  return error.empty() ? ffi::Error::Success() : ffi::Error::Internal("probe: " + error);
}

ffi::Error Write(const ring::Executor& executor, int64_t site, const ffi::RemainingArgs& arguments,
                 std::string_view counted) {
  std::vector<Input> operands;
  if (ffi::Error error = ReadOperands(arguments, operands); error.failure()) return error;
  const size_t row = ring::PartOf(site) * operands.size();
  for (size_t i = 0; i < operands.size() && row + i < counted.size(); ++i) {
    if (counted[row + i] == '0') operands[i].size = 0;
  }
  ring::Record(site, std::move(operands), nullptr, executor);
  return ffi::Error::Success();
}

ring::Executor ExecutorOf(ffi::ThreadPool& pool) {
  const auto schedule = [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); };
  return {false, nullptr, {static_cast<int>(pool.num_threads()), schedule}};
}

[[maybe_unused]] ring::Executor ExecutorOf(void* stream) { return {true, stream, {}}; }

template <class Context>
ffi::Error RecordOn(Context context, ffi::AnyBuffer, ffi::RemainingArgs arguments,
                    ffi::Dictionary attributes, Result result) {
  return Record(ExecutorOf(context), arguments, attributes, result);
}

template <class Context>
ffi::Error WriteOn(Context context, int32_t ordinal, ffi::AnyBuffer, ffi::RemainingArgs arguments,
                   int64_t site, std::string_view counted, Result) {
  return Write(ExecutorOf(context), site + ordinal, arguments, counted);
}

template <class Context>
auto RecordSignature() {
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .template Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .Attrs()
      .template Ret<ffi::AnyBuffer>();
}

template <class Context>
auto WriteSignature() {
  return ffi::Ffi::Bind()
      .Ctx<Context>()
      .template Ctx<ffi::DeviceOrdinal>()
      .template Arg<ffi::AnyBuffer>()
      .RemainingArgs()
      .template Attr<int64_t>("site")
      .template Attr<std::string_view>("counted")
      .template Ret<ffi::AnyBuffer>();
}

// Returns an empty string, or XLA's reason for refusing.
std::string Register(XLA_FFI_Api* api, const char* name, const char* platform,
                     XLA_FFI_Handler* handler, XLA_FFI_Handler_Traits traits = 0) {
  XLA_FFI_Error* error = ffi::Ffi::RegisterStaticHandler(api, name, platform, handler, traits);
  if (!error) return "";
  std::string message = ffi::internal::GetErrorMessage(api, error);
  ffi::internal::DestroyError(api, error);
  return message;
}

}  // namespace

PROBE_EXPORT XLA_FFI_Error* ProbeRecordHost(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(ProbeRecordHost, RecordOn<ffi::ThreadPool>,
                              RecordSignature<ffi::ThreadPool>());
PROBE_EXPORT XLA_FFI_Error* ProbeWriteHost(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(ProbeWriteHost, WriteOn<ffi::ThreadPool>,
                              WriteSignature<ffi::ThreadPool>());

#ifdef PROBE_WITH_CUDA
// Without the trait, a call would cut XLA's CUDA graph in two.
PROBE_EXPORT XLA_FFI_Error* ProbeRecordCuda(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(ProbeRecordCuda, RecordOn<void*>,
                              RecordSignature<ffi::PlatformStream<void*>>(),
                              {ffi::Traits::kCmdBufferCompatible});
PROBE_EXPORT XLA_FFI_Error* ProbeWriteCuda(XLA_FFI_CallFrame* frame);
XLA_FFI_DEFINE_HANDLER_SYMBOL(ProbeWriteCuda, WriteOn<void*>,
                              WriteSignature<ffi::PlatformStream<void*>>(),
                              {ffi::Traits::kCmdBufferCompatible});
#endif

// Registers TensorFlow's handlers under `name`. Returns "" or what went wrong.
PROBE_EXPORT const char* ProbeRegister(XLA_FFI_Api* api, const char* name) {
  static std::string error;
  error = Register(api, name, "Host", ProbeRecordHost);
#ifdef PROBE_WITH_CUDA
  if (error.empty()) {
    error = Register(api, name, "CUDA", ProbeRecordCuda,
                     XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);
  }
#endif
  return error.c_str();
}

}  // namespace probe
