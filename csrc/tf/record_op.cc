// The ProbeRecord op: scans tensors into a ring, as its site says (ring/site.h).
// `turn` is never read. TensorFlow runs the ops, conds and calls that share a variable in order.
#define EIGEN_USE_THREADS

#include "ring/site.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/threadpool.h"

#ifdef PROBE_WITH_CUDA
#include "xla/stream_executor/stream.h"
#endif

namespace probe {
namespace {

namespace tf = tensorflow;

REGISTER_OP("ProbeRecord")
    .Input("turn: resource")
    .Input("operands: T")
    .Attr("T: list({half, bfloat16, float, double})")
    .Attr("site: int")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

DType DTypeOf(const tf::Tensor& tensor) {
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

template <ring::Executor (*ExecutorOf)(tf::OpKernelContext*)>
class RecordOp : public tf::OpKernel {
 public:
  explicit RecordOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("site", &site_));
  }

  void Compute(tf::OpKernelContext* context) override {
    std::vector<Input> operands;
    operands.reserve(context->num_inputs());
    for (int i = 1; i < context->num_inputs(); ++i) {
      const tf::Tensor& tensor = context->input(i);
      operands.push_back({tensor.data(), tensor.NumElements(), DTypeOf(tensor)});
    }
    ring::Record(site_, std::move(operands), nullptr, ExecutorOf(context));
  }

 private:
  int64_t site_;
};

ring::Executor OnCpu(tf::OpKernelContext* context) {
  const auto* workers = context->device()->tensorflow_cpu_worker_threads();
  const auto schedule = [workers](std::function<void()> task) {
    workers->workers->Schedule(std::move(task));
  };
  return {false, nullptr, {workers->num_threads, schedule}};
}
REGISTER_KERNEL_BUILDER(Name("ProbeRecord").Device(tf::DEVICE_CPU), RecordOp<OnCpu>);

#ifdef PROBE_WITH_CUDA
ring::Executor OnGpu(tf::OpKernelContext* context) {
  return {true, context->op_device_context()->stream()->platform_specific_handle().stream, {}};
}
REGISTER_KERNEL_BUILDER(Name("ProbeRecord").Device(tf::DEVICE_GPU).HostMemory("turn"),
                        RecordOp<OnGpu>);
#endif

}  // namespace
}  // namespace probe
