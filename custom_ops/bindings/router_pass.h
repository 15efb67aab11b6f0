// The router's forward and backward passes, as sequences of kernels.
#pragma once

#include "bindings/device.h"
#include "kernels/gating.h"

namespace paddle_moe {

// What the router is differentiable in; also holds the gradients. The bias may be missing.
struct RouterInputs {
  Tensor x;       // [..., D]
  Tensor weight;  // [D, E]
  Tensor bias;    // [E]
};

struct Decision {
  Tensor ids;        // [..., K]
  Tensor scores;     // [..., K]
  Tensor logits;     // [T, E]; empty unless the backward pass needs them
  Tensor counts;     // See Gating::NumCounts; empty likewise.
  Tensor loss = {};  // The backward pass does without.
};

class RouterPass {
 public:
  // Given a seed, x is multiplied by noise within `jitter` of 1.
  RouterPass(const Device& device, const RouterInputs& inputs, const Gating& gating,
             const Tensor& seed, float jitter)
      : device_(device), in_(inputs), gating_(gating), seed_(seed), jitter_(jitter) {}

  // Adds to `tally`. Any of the three may be missing.
  Decision Forward(const Tensor& selection_bias, const Tensor& mask, const Tensor& tally) const;

  // Fills each of `grads` that has elements.
  void Backward(const Decision& decision, const Tensor& score_grads, const Tensor& loss_grad,
                const RouterInputs& grads) const;

 private:
  Tensor NoisyInput() const;
  void AddNoise(const Tensor& from, const Tensor& to) const;
  void SumOverTokens(Rows logit_grads, const Tensor& sum) const;

  int32_t d_model() const { return in_.weight.dims()[0]; }
  Groups all_tokens() const { return {nullptr, 1, gating_.num_tokens}; }

  const Device& device_;
  RouterInputs in_;
  Gating gating_;
  Tensor seed_;
  float jitter_;
};

}  // namespace paddle_moe
