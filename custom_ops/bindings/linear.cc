// One linear layer for each run of rows, for activations that are not fused. Dygraph only.
#include "bindings/weights.h"
#include "kernels/gemm.h"

namespace paddle_moe {
namespace {

constexpr ProductNames kLinear{"Weight", "Bias", "the weight", "the bias"};

// The operator's checked arguments.
struct Linear {
  explicit Linear(const Call& call)
      : device("the rows", call.tensor("X"), GemmBackend::kAuto, &call.tensor(kLinear.weight)) {
    const Shape x = call.shape("X"), weight = call.shape(kLinear.weight);
    RequireRank(kLinear.weight_label, weight, 3);
    RequireShape("the rows", x, {-1, weight[1]});
    RequireShape(kLinear.bias_label, call.shape(kLinear.bias), {weight[0], weight[2]});
    RequireShape("the counts", {call.tensor("Offsets").numel() - 1}, {weight[0]});
    CheckOperandTypes(call, kLinear);
    dtype = device.LayerType(call.dtype("X"));
    groups = {device.Read<int32_t>("the counts", call.tensor("Offsets")),
              static_cast<int32_t>(weight[0]), static_cast<int32_t>(x[0])};
    input = {device.Read("the rows", call.tensor("X")), static_cast<int32_t>(weight[1])};
    operands = ReadOperands(device, call, kLinear);
    d_out = weight[2];
  }

  const Device device;
  DType dtype;
  Groups groups;
  Rows input;
  ProductOperands operands;
  int32_t d_out;
};

Tensors Forward(const Call& call) {
  const Linear linear(call);
  const Tensor y = linear.device.Empty(WithWidth(call.shape("X"), linear.d_out), call.dtype("X"));
  linear.device.Launch(Project{.dtype = linear.dtype,
                               .groups = linear.groups,
                               .input = linear.input,
                               .weights = {linear.operands.weight, linear.d_out},
                               .bias = linear.operands.bias,
                               .output = Data(y)});
  return {y};
}

Tensors Backward(const Call& call) {
  const Linear linear(call);
  const Rows y_grads{linear.device.Read("the gradient", call.tensor("Y@GRAD")), linear.d_out};
  const Gradients grads(linear.device, call, call.differentiated());
  linear.device.Launch(
      Project{.dtype = linear.dtype,
              .groups = linear.groups,
              .input = y_grads,
              .weights = {linear.operands.weight, linear.input.width, /*transposed=*/true},
              .output = grads.Of("X")});
  linear.device.Launch(WeightGradient{.dtype = linear.dtype,
                                      .groups = linear.groups,
                                      .tokens = linear.input,
                                      .rows = y_grads,
                                      .output = grads.Of(kLinear.weight),
                                      .row_sums = grads.Of(kLinear.bias)});
  return grads.tensors();
}

const Names kDifferentiated{"X", kLinear.weight, kLinear.bias};
const Operator kGroupedLinear{
    "grouped_linear", Joined(kDifferentiated, {"Offsets"}), {}, {"Y"}, Forward};
const GradientOperator kGradient{Joined(kDifferentiated, {"Offsets", paddle::Grad("Y")}),
                                 kDifferentiated, Backward};
const bool kRegistered = Register<kGroupedLinear, &kGradient>();

}  // namespace
}  // namespace paddle_moe
