// The router operator's two directions, for the layer operator to call.
#pragma once

#include <vector>

#include "bindings/router_pass.h"

namespace paddle_moe {

// One list, since Paddle parses each attribute's name anew in every call.
using RouterSettings = std::vector<float>;

// `inputs` are x, the weight and any bias. Adds to the tally, in place.
Decision Route(const Tensors& inputs, const Optional<Tensor>& loss_scale,
               const Optional<Tensor>& seed, const Optional<Tensor>& selection_bias,
               const Optional<Tensor>& mask, const Optional<Tensor>& tally,
               const RouterSettings& settings);

// Given a loss scale, the auxiliary loss is back-propagated as though that were its gradient.
Tensors BackpropRouter(const Tensors& inputs, const Optional<Tensor>& loss_scale,
                       const Optional<Tensor>& seed, const Decision& decision,
                       const Tensor& score_grads, const Tensor& loss_grad,
                       const RouterSettings& settings);

}  // namespace paddle_moe
