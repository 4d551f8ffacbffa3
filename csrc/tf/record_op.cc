// The ProbeRecord op: scans tensors into a ring, as its site says (ring/site.h).
// `turn` is never read. TensorFlow runs the ops, conds and calls that share a variable in order.
// ProbeMeasure also gives the tensors' peak (core/peaks.h), and ProbePeaks gives only that.
#include "tf/adapting.h"

namespace probe {
namespace {

REGISTER_OP("ProbeRecord")
    .Input("turn: resource")
    .Input("operands: T")
    .Attr("T: list({half, bfloat16, float, double})")
    .Attr("site: int")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

absl::Status PeakSlots(tf::shape_inference::InferenceContext* context) {
  context->set_output(0, context->Vector(kPeakSlots));
  return absl::OkStatus();
}

REGISTER_OP("ProbeMeasure")
    .Input("turn: resource")
    .Input("operands: T")
    .Output("peaks: double")
    .Attr("T: list({half, bfloat16, float, double})")
    .Attr("site: int")
    .Attr("tensors: int")
    .SetIsStateful()
    .SetShapeFn(PeakSlots);

REGISTER_OP("ProbePeaks")
    .Input("operands: T")
    .Output("peaks: double")
    .Attr("T: list({half, bfloat16, float, double})")
    .SetShapeFn(PeakSlots);

std::vector<Input> Operands(tf::OpKernelContext* context) {
  std::vector<Input> operands;
  operands.reserve(context->num_inputs());
  for (int i = 0; i < context->num_inputs(); ++i) {
    const tf::Tensor& tensor = context->input(i);
    if (tensor.dtype() == tf::DT_RESOURCE) continue;
    operands.push_back(InputOf(tensor));
  }
  return operands;
}

template <ring::Executor (*ExecutorOf)(tf::OpKernelContext*)>
class RecordOp : public tf::OpKernel {
 public:
  explicit RecordOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("site", &site_));
  }

  void Compute(tf::OpKernelContext* context) override {
    ring::Record(site_, Operands(context), nullptr, ExecutorOf(context));
  }

 private:
  int64_t site_;
};

template <ring::Executor (*ExecutorOf)(tf::OpKernelContext*)>
class MeasureOp : public tf::OpKernel {
 public:
  explicit MeasureOp(tf::OpKernelConstruction* context)
      : OpKernel(context), tensors_(context->num_inputs()) {
    if (!context->HasAttr("site")) return;
    OP_REQUIRES_OK(context, context->GetAttr("site", &site_));
    OP_REQUIRES_OK(context, context->GetAttr("tensors", &tensors_));
  }

  void Compute(tf::OpKernelContext* context) override {
    tf::Tensor* peaks;
    OP_REQUIRES_OK(context, context->allocate_output(0, {kPeakSlots}, &peaks));
    const std::string error =
        ring::Measure(site_, Operands(context), nullptr, tensors_,
                      static_cast<double*>(peaks->data()), ExecutorOf(context));
    OP_REQUIRES(context, error.empty(), absl::InternalError("probe: " + error));
  }

 private:
  int64_t site_ = ring::kNoSite, tensors_;
};

REGISTER_KERNEL_BUILDER(Name("ProbeRecord").Device(tf::DEVICE_CPU), RecordOp<OnCpu>);
REGISTER_KERNEL_BUILDER(Name("ProbeMeasure").Device(tf::DEVICE_CPU), MeasureOp<OnCpu>);
REGISTER_KERNEL_BUILDER(Name("ProbePeaks").Device(tf::DEVICE_CPU), MeasureOp<OnCpu>);

#ifdef PROBE_WITH_CUDA
REGISTER_KERNEL_BUILDER(Name("ProbeRecord").Device(tf::DEVICE_GPU).HostMemory("turn"),
                        RecordOp<OnGpu>);
REGISTER_KERNEL_BUILDER(Name("ProbeMeasure").Device(tf::DEVICE_GPU).HostMemory("turn"),
                        MeasureOp<OnGpu>);
REGISTER_KERNEL_BUILDER(Name("ProbePeaks").Device(tf::DEVICE_GPU), MeasureOp<OnGpu>);
#endif

}  // namespace
}  // namespace probe
