// The experts operator's two directions, for the layer operator to call.
#pragma once

#include <string>

#include "bindings/expert_pass.h"

namespace paddle_moe {

// What the forward pass keeps, besides its differentiable inputs.
struct Kept {
  Tensor ids;
  Tensor pre_activation;
  Tensor layout;
};

// `inputs` are x, the scores, both weights and any biases. Returns y, the pre-activation and the
// layout.
Tensors RunExperts(const Tensors& inputs, const Tensor& ids, const std::string& activation,
                   bool keep_pre_activation, bool portable);

// Given `weight_sums`, the two weights' gradients are added to those.
Tensors BackpropExperts(const Tensors& inputs, const Kept& kept, const Tensor& y_grad,
                        const std::string& activation, bool portable, int wanted_grads,
                        const Tensors& weight_sums = {}, const ThroughScores& through_scores = {});

}  // namespace paddle_moe
