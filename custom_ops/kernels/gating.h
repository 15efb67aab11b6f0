// From logits to choices, and back. Logits, probabilities and scores are "wide": float64 when the
// layer is, otherwise float32.
#pragma once

#include "kernels/task.h"

namespace paddle_moe {

struct Gating {
  DType dtype;  // The layer's.
  int32_t num_tokens;
  int32_t num_experts;
  int32_t top_k;
  bool renormalize;  // A token's scores sum to 1, instead of being its top probabilities.
  double balance_weight;

  MOE_HOST_DEVICE bool HasBalanceLoss() const { return balance_weight != 0; }
  MOE_HOST_DEVICE bool NeedsProbabilities() const { return !renormalize || HasBalanceLoss(); }

  // The balance loss is this factor times the sum of probability[token, e] * count[e].
  MOE_HOST_DEVICE double BalanceFactor() const {
    const double tokens = num_tokens > 0 ? num_tokens : 1;
    return balance_weight * num_experts / (tokens * tokens * top_k);
  }
};

// Best first. Ties go to the lower expert, and NaN beats every number, so that it spreads.
struct ChooseExperts {
  Gating gating;
  void* logits;  // [T, E]; replaced by their softmax if the gating needs probabilities
  int64_t* ids;  // [T, K]
  void* scores;  // [T, K]
  void* loss;    // Set to 0, which spares a launch where there is no balance loss.
};

struct BalanceLoss {
  Gating gating;
  const void* probabilities;  // [T, E]
  const int32_t* counts;      // [E]
  void* loss;                 // A scalar.
};

struct LogitGradient {
  Gating gating;
  const void* probabilities;  // [T, E], if the gating needs them
  const int32_t* counts;      // [E], if it has a balance loss
  const int64_t* ids;         // [T, K]
  const void* scores;         // [T, K]
  const void* score_grads;    // [T, K]; optional
  Reals loss_grad;            // A scalar; optional
  void* logit_grads;          // [T, E], in the layer's type
};

void Run(const ChooseExperts&, Cpu);
void Run(const BalanceLoss&, Cpu);
void Run(const LogitGradient&, Cpu);

void Run(const ChooseExperts&, const Gpu&);
void Run(const BalanceLoss&, const Gpu&);
void Run(const LogitGradient&, const Gpu&);

}  // namespace paddle_moe
