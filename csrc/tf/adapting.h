// TensorFlow's tensors and devices, as the rings take them.
#pragma once

#define EIGEN_USE_THREADS

#include "core/peaks.h"
#include "ring/site.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

#ifdef PROBE_WITH_CUDA
#include "xla/stream_executor/stream.h"
#endif

namespace probe {

namespace tf = tensorflow;

inline DType DTypeOf(const tf::Tensor& tensor) {
  switch (tensor.dtype()) {
    case tf::DT_HALF:
      return DType::kFloat16;
    case tf::DT_BFLOAT16:
      return DType::kBFloat16;
    case tf::DT_FLOAT:
      return DType::kFloat32;
    default:
      return DType::kFloat64;
  }
}

inline Input InputOf(const tf::Tensor& tensor) {
  const uint32_t row = tensor.dims() ? RowOf(tensor.dim_size(tensor.dims() - 1)) : 0;
  return {tensor.data(), tensor.NumElements(), DTypeOf(tensor), row};
}

inline ring::Executor OnCpu(tf::OpKernelContext* context) {
  const auto* workers = context->device()->tensorflow_cpu_worker_threads();
  const auto schedule = [workers](std::function<void()> task) {
    workers->workers->Schedule(std::move(task));
  };
  return {false, nullptr, {workers->num_threads, schedule}};
}

#ifdef PROBE_WITH_CUDA
inline ring::Executor OnGpu(tf::OpKernelContext* context) {
  return {true, context->op_device_context()->stream()->platform_specific_handle().stream, {}};
}
#endif

}  // namespace probe
