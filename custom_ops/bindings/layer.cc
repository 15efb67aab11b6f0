// The router and the experts as one operator, for dygraph. Paddle spends tens of microseconds on
// each operator that it starts, and a kernel of its own on adding up x's two gradients.
#include "bindings/experts.h"
#include "bindings/router.h"

namespace paddle_moe {
namespace {

// The operator's list of inputs is x, the router's one or two parameters, and the experts' two or
// four.
auto FirstOfExperts(const Tensors& inputs) { return inputs.begin() + 2 + inputs.size() % 2; }

Tensors OfRouter(const Tensors& inputs) { return {inputs.begin(), FirstOfExperts(inputs)}; }

Tensors OfExperts(const Tensors& inputs, const Tensor& scores) {
  Tensors list{inputs[0], scores};
  list.insert(list.end(), FirstOfExperts(inputs), inputs.end());
  return list;
}

Tensors Forward(const Tensors& inputs, const Optional<Tensor>& loss_scale,
                const Optional<Tensor>& seed, const Optional<Tensor>& selection_bias,
                const Optional<Tensor>& mask, const Optional<Tensor>& tally,
                const RouterSettings& settings, const std::string& activation,
                bool keep_pre_activation, bool portable, int /*wanted_grads*/) {
  const Decision decision =
      Route(OfRouter(inputs), loss_scale, seed, selection_bias, mask, tally, settings);
  Tensors outputs = RunExperts(OfExperts(inputs, decision.scores), decision.ids, activation,
                               keep_pre_activation, portable);
  outputs.insert(outputs.end(), {decision.ids, decision.scores, decision.logits, decision.counts});
  return outputs;
}

Tensors Backward(const Tensors& inputs, const Optional<Tensor>& loss_scale,
                 const Optional<Tensor>& seed, const Tensor& pre_activation, const Tensor& layout,
                 const Tensor& ids, const Tensor& scores, const Tensor& logits,
                 const Tensor& counts, const Tensor& y_grad, const RouterSettings& settings,
                 const std::string& activation, bool /*keep_pre_activation*/, bool portable,
                 int wanted_grads) {
  Tensors grads;
  const auto through_router = [&](const Tensor& score_grads) {
    grads = BackpropRouter(OfRouter(inputs), loss_scale, seed, {ids, scores, logits, counts},
                           score_grads, Tensor(), settings);
    return grads[0];
  };
  const Tensors expert_grads =
      BackpropExperts(OfExperts(inputs, scores), {ids, pre_activation, layout}, y_grad, activation,
                      portable, wanted_grads, {}, through_router);
  grads[0] = expert_grads[0];
  grads.insert(grads.end(), expert_grads.begin() + 2, expert_grads.end());
  return grads;
}

}  // namespace
}  // namespace paddle_moe

#define MOE_KEPT_INPUTS \
  paddle::Vec("Inputs"), paddle::Optional("LossScale"), paddle::Optional("Seed")
#define MOE_KEPT_OUTPUTS "PreActivation", "Layout", "Ids", "Scores", "Logits", "Counts"
#define MOE_ATTRIBUTES                                                                     \
  {"settings: std::vector<float>", "activation: std::string", "keep_pre_activation: bool", \
   "portable: bool", "wanted_grads: int"}

PD_BUILD_OP(paddle_moe_layer)
    .Inputs({MOE_KEPT_INPUTS, paddle::Optional("SelectionBias"), paddle::Optional("Mask"),
             paddle::Optional("Tally")})
    .Attrs(MOE_ATTRIBUTES)
    .Outputs({"Y", MOE_KEPT_OUTPUTS})
    .SetKernelFn(PD_KERNEL(paddle_moe::Forward));

PD_BUILD_GRAD_OP(paddle_moe_layer)
    .Inputs({MOE_KEPT_INPUTS, MOE_KEPT_OUTPUTS, paddle::Grad("Y")})
    .Attrs(MOE_ATTRIBUTES)
    .Outputs({paddle::Grad(paddle::Vec("Inputs"))})
    .SetKernelFn(PD_KERNEL(paddle_moe::Backward));
