// The ranks that each route a part of one batch. Each gets the whole batch's loss, and that loss's
// gradient for its own tokens. Only counts, two numbers and the parameters' gradients travel, all
// on the operator's stream, so the host does not wait.
//
//   tensor group    cuts x along its first axis, as sequence parallelism does. Nothing else sums
//                   the parameters' gradients over these ranks.
//   context group   cuts each sequence. The optimizer sums or averages the gradients.
//
// This is for dygraph: a static executor could reorder the sums of independent routers.
#pragma once

#include "bindings/gradients.h"
#include "bindings/router_pass.h"
#include "bindings/router_settings.h"

namespace paddle_moe {

class RouterPeers {
 public:
  RouterPeers(const Device& device, const Call& call, const RouterSettings& settings)
      : device_(device), call_(call), settings_(settings) {}

  // In place of the pass's own. `counts` holds those of the decision.
  void Forward(const RouterPass& pass, const Decision& decision, const Tensor& counts) const;

  // Makes up for an optimizer that averages over the context group.
  float LossFactorInBackward() const;
  void SumParameterGradients(const Gradients& grads) const;

 private:
  void SumCounts(const Gating& gating, const Tensor& counts) const;

  const Device& device_;
  const Call& call_;
  RouterSettings settings_;
};

}  // namespace paddle_moe
