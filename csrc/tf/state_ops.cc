// ProbeKeep and ProbeRecordState stand on either side of an optimizer's update (ring/site.h).
// They take the variables themselves. A value that was read from one would share its buffer, and
// make TensorFlow copy it for the update.
#include "tf/adapting.h"
// After the Eigen setting that it needs.
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace probe {
namespace {

REGISTER_OP("ProbeKeep")
    .Input("turn: resource")
    .Input("updated: N * resource")
    .Output("kept: float")
    .Attr("N: int")
    .Attr("site: int")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::UnknownShape);

REGISTER_OP("ProbeRecordState")
    .Input("turn: resource")
    .Input("variables: N * resource")
    .Input("kept: float")
    .Attr("N: int")
    .Attr("updated: int")
    .Attr("site: int")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

class StateOp : public tf::OpKernel {
 public:
  explicit StateOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("site", &site_));
    OP_REQUIRES_OK(context, context->GetAttr("N", &count_));
  }

 protected:
  // A variable that has no value counts as empty. `held` keeps the buffers alive.
  std::vector<Input> Variables(tf::OpKernelContext* context, std::vector<tf::Tensor>& held) const {
    std::vector<Input> inputs(count_, {nullptr, 0, DType::kFloat32});
    for (int i = 0; i < count_; ++i) {
      tf::core::RefCountPtr<tf::Var> variable;
      const auto& handle = context->input(1 + i).flat<tf::ResourceHandle>()(0);
      if (!tf::LookupResource(context, handle, &variable).ok()) continue;
      const tf::tf_shared_lock lock(*variable->mu());
      const tf::Tensor& value = held.emplace_back(*variable->tensor());
      if (value.IsInitialized()) inputs[i] = InputOf(value);
    }
    return inputs;
  }

  // -1 if they cannot be kept.
  static int64_t RoomFor(const std::vector<Input>& variables, int count) {
    int64_t values = 0;
    for (int i = 0; i < count; ++i) {
      if (variables[i].dtype != DType::kFloat32) return -1;
      values += KeptValues(variables[i].size);
    }
    return values;
  }

  int64_t site_;
  int count_;
};

template <ring::Executor (*ExecutorOf)(tf::OpKernelContext*)>
class KeepOp : public StateOp {
 public:
  using StateOp::StateOp;

  void Compute(tf::OpKernelContext* context) override {
    std::vector<tf::Tensor> held;
    std::vector<Input> updated = Variables(context, held);
    const int64_t values = RoomFor(updated, count_);
    tf::Tensor kept;
    if (values >= 0 && context->allocate_temp(tf::DT_FLOAT, {values}, &kept).ok()) {
      ring::KeepBefore(site_, std::move(updated), kept.flat<float>().data(), ExecutorOf(context));
    }
    context->set_output(0, kept);  // empty if memory ran out, which must not end the training
  }
};

template <ring::Executor (*ExecutorOf)(tf::OpKernelContext*)>
class RecordStateOp : public StateOp {
 public:
  explicit RecordStateOp(tf::OpKernelConstruction* context) : StateOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("updated", &updated_));
    OP_REQUIRES(context, 0 <= updated_ && updated_ <= count_,
                absl::InvalidArgumentError("probe: more variables are updated than given"));
  }

  void Compute(tf::OpKernelContext* context) override {
    std::vector<tf::Tensor> held;
    const std::vector<Input> variables = Variables(context, held);
    const tf::Tensor& kept = context->input(1 + count_);  // nothing else uses it, so it may change
    if (kept.NumElements() != RoomFor(variables, updated_)) {
      return ring::Complain(site_, "there was no memory for a copy of the weights");
    }
    ring::RecordAfter(site_, variables, updated_, static_cast<float*>(kept.data()),
                      ExecutorOf(context));
  }

 private:
  int updated_;
};

REGISTER_KERNEL_BUILDER(Name("ProbeKeep").Device(tf::DEVICE_CPU), KeepOp<OnCpu>);
REGISTER_KERNEL_BUILDER(Name("ProbeRecordState").Device(tf::DEVICE_CPU), RecordStateOp<OnCpu>);

#ifdef PROBE_WITH_CUDA
REGISTER_KERNEL_BUILDER(
    Name("ProbeKeep").Device(tf::DEVICE_GPU).HostMemory("turn").HostMemory("updated"),
    KeepOp<OnGpu>);
REGISTER_KERNEL_BUILDER(
    Name("ProbeRecordState").Device(tf::DEVICE_GPU).HostMemory("turn").HostMemory("variables"),
    RecordStateOp<OnGpu>);
#endif

}  // namespace
}  // namespace probe
