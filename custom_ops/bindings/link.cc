// A node in dygraph's backward pass that changes nothing: it hands "X" on, and gives each of the
// "Others" a gradient of zeros. Paddle's own operators cannot do that for a tensor without
// elements. With a "refusal" it raises that instead; a hook's error would reach Python as OSError.
#include "bindings/device.h"
#include "bindings/operator.h"

namespace paddle_moe {
namespace {

Tensor Alias(const Tensor& tensor) {
  if (tensor.numel() == 0) return Allocate(tensor.shape(), tensor.dtype(), paddle::CPUPlace());
  return tensor;  // Paddle gives the output a header of its own, on the same memory.
}

Tensors Forward(const Call& call) { return {Alias(call.tensor("X"))}; }

Tensors Backward(const Call& call) {
  if (const auto& refusal = call.attribute<std::string>("refusal"); !refusal.empty()) {
    PADDLE_THROW(phi::errors::PreconditionNotMet("%s", refusal));
  }
  Tensors grads{Alias(call.tensor("Y@GRAD"))};
  for (const Tensor& other : call.list("Others")) {
    grads.push_back(Device("a parameter", other).Zeros(other.shape(), other.dtype()));
  }
  return grads;
}

const Operator kLink{
    "link", {"X", paddle::Vec("Others")}, {"refusal: std::string"}, {"Y"}, Forward};
const GradientOperator kGradient{
    {paddle::Vec("Others"), paddle::Grad("Y")}, {"X", paddle::Vec("Others")}, Backward};
const bool kRegistered = Register<kLink, &kGradient>();

}  // namespace
}  // namespace paddle_moe
