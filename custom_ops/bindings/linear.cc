// One linear layer for each run of rows, for activations that are not fused. Dygraph only.
#include "bindings/device.h"
#include "kernels/gemm.h"

namespace paddle_moe {
namespace {

struct Linear {
  Linear(const Tensor& x, const Tensor& weight, const Tensor& offsets)
      : device("the rows", x),
        dtype(device.LayerType(x.dtype())),
        groups{Data<int32_t>(offsets), static_cast<int32_t>(weight.dims()[0]),
               static_cast<int32_t>(x.dims()[0])},
        d_in(weight.dims()[1]),
        d_out(weight.dims()[2]),
        input(device.Input("the rows", x)),
        weights(device.Input("the weight", weight)) {}

  Device device;
  DType dtype;
  Groups groups;
  int32_t d_in, d_out;
  Tensor input, weights;
};

Tensors Forward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& offsets) {
  RequireRank("the weight", weight.shape(), 3);
  RequireShape("the rows", x.shape(), {-1, weight.dims()[1]});
  RequireShape("the bias", bias.shape(), {weight.dims()[0], weight.dims()[2]});
  RequireShape("the counts", {offsets.numel() - 1}, {weight.dims()[0]});
  RequireDtypeOfX("the weight", weight.dtype(), x.dtype());
  RequireDtypeOfX("the bias", bias.dtype(), x.dtype());
  const Linear linear(x, weight, offsets);
  const Tensor biases = linear.device.Input("the bias", bias);
  const Tensor y = linear.device.Empty(WithWidth(x.shape(), linear.d_out), x.dtype());
  linear.device.Launch(Project{.dtype = linear.dtype,
                               .groups = linear.groups,
                               .input = {Data(linear.input), linear.d_in},
                               .weights = {Data(linear.weights), linear.d_out},
                               .bias = Data(biases),
                               .output = Data(y)});
  return {y};
}

Tensors Backward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& offsets,
                 const Tensor& y_grad) {
  const Linear linear(x, weight, offsets);
  const Tensor aligned = linear.device.Input("the gradient", y_grad);
  const Rows rows{Data(aligned), linear.d_out};
  const Tensors grads = linear.device.NewGradients({x, weight, bias}, /*wanted_grads=*/~0);
  linear.device.Launch(Project{.dtype = linear.dtype,
                               .groups = linear.groups,
                               .input = rows,
                               .weights = {Data(linear.weights), linear.d_in, /*transposed=*/true},
                               .output = Data(grads[0])});
  linear.device.Launch(WeightGradient{.dtype = linear.dtype,
                                      .groups = linear.groups,
                                      .tokens = {Data(linear.input), linear.d_in},
                                      .rows = rows,
                                      .output = Data(grads[1]),
                                      .row_sums = Data(grads[2])});
  return grads;
}

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_grouped_linear)
    .Inputs({"X", "Weight", "Bias", "Offsets"})
    .Outputs({"Y"})
    .SetKernelFn(PD_KERNEL(paddle_moe::Forward));

PD_BUILD_GRAD_OP(paddle_moe_grouped_linear)
    .Inputs({"X", "Weight", "Bias", "Offsets", paddle::Grad("Y")})
    .Outputs({paddle::Grad("X"), paddle::Grad("Weight"), paddle::Grad("Bias")})
    .SetKernelFn(PD_KERNEL(paddle_moe::Backward));
