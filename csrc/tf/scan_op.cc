// The ProbeScan op: one record for each of a list of tensors.
#define EIGEN_USE_THREADS

#include "cpu/scan.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/platform/threadpool.h"

#ifdef PROBE_WITH_CUDA
#include "cuda/scan.h"
#include "xla/stream_executor/stream.h"
#endif

namespace probe {
namespace {

namespace tf = tensorflow;

REGISTER_OP("ProbeScan")
    .Input("enabled: int64")
    .Input("tensors: T")
    .Output("records: int64")
    .Attr("T: list({half, bfloat16, float, double})")
    .Attr("limits: list(int)")
    .SetShapeFn([](tf::shape_inference::InferenceContext* c) {
      c->set_output(0, c->Matrix(c->num_inputs() - 1, int64_t{kRecordWidth}));
      return absl::OkStatus();
    });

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

class ScanOp : public tf::OpKernel {
 public:
  explicit ScanOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    std::vector<int64_t> words;
    OP_REQUIRES_OK(context, context->GetAttr("limits", &words));
    OP_REQUIRES(context, words.size() == kLimitWords,
                absl::InvalidArgumentError("limits must hold three thresholds for each dtype"));
    limits_ = LimitsFromWords(words.data());
  }

  void Compute(tf::OpKernelContext* context) final {
    OP_REQUIRES(context, context->input(0).NumElements() == 1,
                absl::InvalidArgumentError("enabled must be a scalar"));
    std::vector<Input> inputs;
    inputs.reserve(context->num_inputs() - 1);
    for (int i = 1; i < context->num_inputs(); ++i) {
      const tf::Tensor& tensor = context->input(i);
      inputs.push_back({tensor.data(), tensor.NumElements(), DTypeOf(tensor)});
    }
    tf::Tensor* records;
    const tf::TensorShape shape{static_cast<int64_t>(inputs.size()), int64_t{kRecordWidth}};
    OP_REQUIRES_OK(context, context->allocate_output(0, shape, &records));
    Scan(context, inputs, static_cast<const int64_t*>(context->input(0).data()),
         static_cast<int64_t*>(records->data()));
  }

 protected:
  virtual void Scan(tf::OpKernelContext* context, const std::vector<Input>& inputs,
                    const int64_t* enabled, int64_t* records) = 0;
  Limits limits_;
};

class CpuScanOp : public ScanOp {
  using ScanOp::ScanOp;

  void Scan(tf::OpKernelContext* context, const std::vector<Input>& inputs, const int64_t* enabled,
            int64_t* records) override {
    if (!*enabled) return;
    const auto* workers = context->device()->tensorflow_cpu_worker_threads();
    const auto schedule = [workers](std::function<void()> task) {
      workers->workers->Schedule(std::move(task));
    };
    cpu::Scan(inputs, limits_, records, {workers->num_threads, schedule});
  }
};

REGISTER_KERNEL_BUILDER(Name("ProbeScan").Device(tf::DEVICE_CPU), CpuScanOp);

#ifdef PROBE_WITH_CUDA
class GpuScanOp : public ScanOp {
  using ScanOp::ScanOp;

  void Scan(tf::OpKernelContext* context, const std::vector<Input>& inputs, const int64_t* enabled,
            int64_t* records) override {
    auto* device = context->op_device_context();
    OP_REQUIRES(context, device && device->stream(),
                absl::InternalError("probe: the GPU has no stream"));
    const std::string error = cuda::Scan(inputs, limits_, enabled, records,
                                         device->stream()->platform_specific_handle().stream);
    OP_REQUIRES(context, error.empty(), absl::InternalError("probe: " + error));
  }
};

REGISTER_KERNEL_BUILDER(Name("ProbeScan").Device(tf::DEVICE_GPU), GpuScanOp);
#endif

}  // namespace
}  // namespace probe
