// The router and the experts as one operator, for dygraph. Paddle spends tens of microseconds on
// each operator that it starts, and a kernel of its own on adding up x's two gradients.
#include "bindings/experts.h"
#include "bindings/record.h"
#include "bindings/router.h"

namespace paddle_moe {
namespace {

// The operator's checked arguments. Its list of inputs is x, the router's one or two parameters,
// and the experts' two or four.
struct Layer {
  Layer(const Tensors& inputs, const OptionalRouterInputs& optional, const RouterSettings& settings,
        const std::string& activation, bool keep_pre_activation, bool portable)
      : x(inputs[0]),
        first_of_experts(2 + inputs.size() % 2),
        router_device("x", x, IsPortable(settings)),
        device("x", x, portable),
        router(ReadRouter(router_device, x, {inputs.begin() + 1, inputs.begin() + first_of_experts},
                          optional, settings)),
        bank(ReadExperts(device, x, {inputs.begin() + first_of_experts, inputs.end()}, activation)),
        record(router.gating(), bank, keep_pre_activation) {}

  ExpertPass Experts(void* memory) const {
    const Decision decision = record.DecisionIn(memory);
    const int32_t top_k = router.gating().top_k, num_slots = router.gating().NumSlots();
    const Batch batch{
        router.x(), {decision.ids, /*is_wide=*/true}, decision.scores, top_k, num_slots, num_slots};
    return {device, bank, batch, record.KeptIn(memory)};
  }

  const Tensor& x;
  const size_t first_of_experts;
  const Device router_device, device;  // Each part chooses its kernels.
  const RouterPass router;
  const ExpertBank bank;
  const Record record;
};

Tensors Forward(const Tensors& inputs, const Optional<Tensor>& loss_scale,
                const Optional<Tensor>& seed, const Optional<Tensor>& selection_bias,
                const Optional<Tensor>& mask, const Optional<Tensor>& tally,
                const RouterSettings& settings, const std::string& activation,
                bool keep_pre_activation, bool portable, int /*wanted_grads*/) {
  const Layer layer(inputs, {IfGiven(loss_scale), IfGiven(seed), selection_bias, mask, tally},
                    settings, activation, keep_pre_activation, portable);
  const Tensor record = layer.device.Empty({layer.record.bytes()}, DataType::UINT8);
  void* memory = Data(record);
  layer.router.Forward(layer.record.DecisionIn(memory));
  return {layer.Experts(memory).Forward(layer.x.shape()), record};
}

Tensors Backward(const Tensors& inputs, const Optional<Tensor>& loss_scale,
                 const Optional<Tensor>& seed, const Tensor& record, const Tensor& y_grad,
                 const RouterSettings& settings, const std::string& activation,
                 bool keep_pre_activation, bool portable, int wanted_grads) {
  const Layer layer(inputs, {IfGiven(loss_scale), IfGiven(seed)}, settings, activation,
                    keep_pre_activation, portable);
  const Device& device = layer.device;
  const Tensor& x = layer.x;
  void* memory = device.Read("what the forward pass kept", record);
  const Tensors grads = device.NewGradients(inputs, wanted_grads);
  const bool reaches_router = wanted_grads % (1 << layer.first_of_experts) != 0;
  const Tensor score_grads =
      device.EmptyIf(reaches_router, {layer.router.gating().NumSlots()}, Widened(x.dtype()));

  const auto through_router = [&] {
    if (!reaches_router) return Tensor();
    const Tensor x_grad = device.EmptyIf(wanted_grads & 1, x.shape(), x.dtype());
    void* bias_grad = layer.first_of_experts == 3 ? Data(grads[2]) : nullptr;
    layer.router.Backward(layer.record.DecisionIn(memory), Data(score_grads), {},
                          {Data(x_grad), Data(grads[1]), bias_grad});
    return x_grad;
  };
  layer.Experts(memory).Backward(
      ReadOutputGradient(device, x, y_grad),
      {ExpertGradsIn(grads, layer.first_of_experts), Data(grads[0]), Data(score_grads)},
      through_router);
  return grads;
}

}  // namespace
}  // namespace paddle_moe

#define MOE_KEPT_INPUTS \
  paddle::Vec("Inputs"), paddle::Optional("LossScale"), paddle::Optional("Seed")
#define MOE_ATTRIBUTES                                                                     \
  {"settings: std::vector<float>", "activation: std::string", "keep_pre_activation: bool", \
   "portable: bool", "wanted_grads: int"}

PD_BUILD_OP(paddle_moe_layer)
    .Inputs({MOE_KEPT_INPUTS, paddle::Optional("SelectionBias"), paddle::Optional("Mask"),
             paddle::Optional("Tally")})
    .Attrs(MOE_ATTRIBUTES)
    .Outputs({"Y", "Record"})
    .SetKernelFn(PD_KERNEL(paddle_moe::Forward));

PD_BUILD_GRAD_OP(paddle_moe_layer)
    .Inputs({MOE_KEPT_INPUTS, "Record", paddle::Grad("Y")})
    .Attrs(MOE_ATTRIBUTES)
    .Outputs({paddle::Grad(paddle::Vec("Inputs"))})
    .SetKernelFn(PD_KERNEL(paddle_moe::Backward));
