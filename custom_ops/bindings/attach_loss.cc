// Hands "X" on. When that gets its gradient, "Loss" gets the gradient "Scale", as if the scaled
// loss had been added to the model's.
#include "bindings/device.h"
#include "bindings/operator.h"

namespace paddle_moe {
namespace {

Tensor Copied(const char* name, const Tensor& tensor) {
  const Device device(name, tensor);
  const Tensor copy = device.Empty(tensor.shape(), tensor.dtype());
  if (copy.numel() > 0) device.Launch(CopyBytes{Data(tensor), Data(copy), Bytes(tensor)});
  return copy;
}

struct AttachLoss {
  static Tensors Run(const Call& call) { return {Copied("scores", call.tensor("X"))}; }
  static Shapes InferShapes(const Call& call) { return {call.shape("X")}; }
  static Dtypes InferDtypes(const Call& call) { return {call.dtype("X")}; }
};

struct Backward {
  static Tensors Run(const Call& call) {
    return {Copied("the gradient", call.tensor("Y@GRAD")), Copied("scale", call.tensor("Scale"))};
  }
  static Shapes InferShapes(const Call& call) {
    return {call.shape("Y@GRAD"), call.shape("Scale")};
  }
  static Dtypes InferDtypes(const Call& call) {
    return {call.dtype("Y@GRAD"), call.dtype("Scale")};
  }
};

const Operator kAttachLoss = Describe<AttachLoss>("attach_loss", {"X", "Loss", "Scale"}, {}, {"Y"});
const GradientOperator kGradient{{"Scale", paddle::Grad("Y")},
                                 {"X", "Loss"},
                                 Backward::Run,
                                 Backward::InferShapes,
                                 Backward::InferDtypes};
const bool kRegistered = Register<kAttachLoss, &kGradient>();

}  // namespace
}  // namespace paddle_moe
