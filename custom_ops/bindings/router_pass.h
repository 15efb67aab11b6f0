// The router's forward and backward passes, as sequences of kernels.
#pragma once

#include "bindings/weights.h"
#include "kernels/gating.h"

namespace paddle_moe {

// All after the operands may be null.
struct RouterInputs {
  DataType dtype;
  int32_t d_model;
  const void* x;                // [T, D]
  ProductOperands operands;     // From D to E.
  const float* selection_bias;  // [E]
  const bool* mask;             // [T]
  double* tally;                // The forward pass adds to it.
  Reals loss_scale;             // Stands in for the gradient of the loss.
  const int64_t* seed;          // Multiplies x by noise within `jitter` of 1.
  float jitter;
  int32_t part;  // The noise is that of x's place among equal parts of a batch.
};

struct Decision {
  int64_t* ids;     // [T, K]
  void* scores;     // [T, K]
  void* logits;     // [T, E]; null unless the backward pass needs them
  int32_t* counts;  // See Gating::NumCounts; only if the pass `NeedsStatistics`.
  void* loss;       // The backward pass does without.
};

// Null for each that is not wanted.
struct RouterGrads {
  ProductGrads operands;
  void* x;
};

class RouterPass {
 public:
  RouterPass(const Device& device, const RouterInputs& inputs, const Gating& gating)
      : device_(device), in_(inputs), gating_(gating) {}

  const void* x() const { return in_.x; }
  const Gating& gating() const { return gating_; }
  bool NeedsStatistics() const { return gating_.HasLoss() || in_.tally; }

  // `sort` is of the choices, and is then run too.
  void Forward(Decision decision, const SortSlots* sort = nullptr) const;
  // The first half of that, which needs a place for the logits, and the task for the second.
  void Choose(const Decision& decision, const SortSlots* sort = nullptr) const;
  RouterStatistics StatisticsOf(const Decision& decision) const;

  void Backward(const Decision& decision, const void* score_grads, Reals loss_grad,
                const RouterGrads& grads) const;

 private:
  // x as the product reads it. With noise, that is made anew for each pass, in `room`.
  Rows NoisyInput(Tensor& room) const;
  void AddNoise(const void* from, void* to) const;
  Tensor ScratchIf(bool needed, int32_t width) const;
  void SumOverTokens(Rows logit_grads, void* sum) const;

  Groups all_tokens() const { return {nullptr, 1, gating_.num_tokens}; }

  const Device& device_;
  RouterInputs in_;
  Gating gating_;
};

}  // namespace paddle_moe
