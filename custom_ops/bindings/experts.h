// The experts operator's checks, which the layer operator shares.
#pragma once

#include <string>

#include "bindings/expert_pass.h"

namespace paddle_moe {

// `parameters` are both weights and any biases. They must fit x.
ExpertBank ReadExperts(const Device& device, const Tensor& x, const Tensors& parameters,
                       const std::string& activation);

const void* ReadOutputGradient(const Device& device, const Tensor& x, const Tensor& y_grad);

// The last of `grads`, from `first` on, are the parameters'.
ExpertParameters ExpertGradsIn(const Tensors& grads, size_t first);

}  // namespace paddle_moe
