// The router operator's checks, which the layer operator shares.
#pragma once

#include <vector>

#include "bindings/router_pass.h"

namespace paddle_moe {

// One list, since Paddle parses each attribute's name anew in every call.
using RouterSettings = std::vector<float>;

bool IsPortable(const RouterSettings& settings);

// The backward pass has only the first two.
struct OptionalRouterInputs {
  Optional<Tensor> loss_scale, seed, selection_bias = {}, mask = {}, tally = {};
};

// `parameters` are the weight and any bias. They must fit x.
RouterPass ReadRouter(const Device& device, const Tensor& x, const Tensors& parameters,
                      const OptionalRouterInputs& optional, const RouterSettings& settings);

}  // namespace paddle_moe
