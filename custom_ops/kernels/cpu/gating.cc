#include "kernels/gating.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/cpu/real.h"

namespace paddle_moe {
namespace {

using cpu::RowOf;

template <typename Real>
void Softmax(Real* values, int32_t size, Real largest) {
  double sum = 0;
  for (int32_t i = 0; i < size; ++i) sum += values[i] = std::exp(values[i] - largest);
  for (int32_t i = 0; i < size; ++i) values[i] /= sum;
}

template <typename Real>
double DotCounts(const Real* probabilities, const int32_t* counts, int32_t size) {
  double sum = 0;
  for (int32_t e = 0; e < size; ++e) sum += double{probabilities[e]} * counts[e];
  return sum;
}

template <typename Real>
void Choose(const ChooseExperts& task) {
  const Gating& gating = task.gating;
  const int32_t top_k = gating.top_k;
  *static_cast<Real*>(task.loss) = 0;
  std::vector<int32_t> order(gating.num_experts);
  for (int64_t token = 0; token < gating.num_tokens; ++token) {
    Real* logits = RowOf<Real>(task.logits, token, gating.num_experts);
    Real* scores = RowOf<Real>(task.scores, token, top_k);
    const auto beats = [&](int32_t a, int32_t b) {
      return logits[a] > logits[b] || (std::isnan(logits[a]) && !std::isnan(logits[b]));
    };
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + top_k, order.end(),
                      [&](int32_t a, int32_t b) { return a < b ? !beats(b, a) : beats(a, b); });
    std::copy_n(order.begin(), top_k, task.ids + token * top_k);

    const auto pick_scores = [&] {
      for (int32_t k = 0; k < top_k; ++k) scores[k] = logits[order[k]];
    };
    const Real largest = logits[order[0]];
    if (gating.renormalize) {
      pick_scores();
      Softmax(scores, top_k, largest);
    }
    if (gating.NeedsProbabilities()) Softmax(logits, gating.num_experts, largest);
    if (!gating.renormalize) pick_scores();
  }
}

template <typename Real>
void Balance(const BalanceLoss& task) {
  const Gating& gating = task.gating;
  double sum = 0;
  for (int64_t token = 0; token < gating.num_tokens; ++token) {
    sum += DotCounts(RowOf<Real>(task.probabilities, token, gating.num_experts), task.counts,
                     gating.num_experts);
  }
  *static_cast<Real*>(task.loss) = gating.BalanceFactor() * sum;
}

template <typename Real>
void Backprop(const LogitGradient& task) {
  const Gating& gating = task.gating;
  const int32_t num_experts = gating.num_experts, top_k = gating.top_k;
  const double balance = task.loss_grad.data ? task.loss_grad[0] * gating.BalanceFactor() : 0;
  for (int64_t token = 0; token < gating.num_tokens; ++token) {
    Real* grads = RowOf<Real>(task.logit_grads, token, num_experts);
    std::fill_n(grads, num_experts, Real{0});
    if (balance != 0) {
      const Real* p = RowOf<Real>(task.probabilities, token, num_experts);
      const double mean_count = DotCounts(p, task.counts, num_experts);
      for (int32_t e = 0; e < num_experts; ++e) {
        grads[e] = balance * p[e] * (task.counts[e] - mean_count);
      }
    }
    if (!task.score_grads) continue;

    const Real* scores = RowOf<Real>(task.scores, token, top_k);
    const Real* score_grads = RowOf<Real>(task.score_grads, token, top_k);
    const Real mean_grad = std::inner_product(scores, scores + top_k, score_grads, Real{0});
    if (!gating.renormalize) {
      const Real* p = RowOf<Real>(task.probabilities, token, num_experts);
      for (int32_t e = 0; e < num_experts; ++e) grads[e] -= p[e] * mean_grad;
    }
    const Real baseline = gating.renormalize ? mean_grad : 0;
    for (int32_t k = 0; k < top_k; ++k) {
      grads[task.ids[token * top_k + k]] += scores[k] * (score_grads[k] - baseline);
    }
  }
}

}  // namespace

void Run(const ChooseExperts& task, Cpu) {
  cpu::WithReal(task.gating.dtype, [&](auto real) { Choose<decltype(real)>(task); });
}

void Run(const BalanceLoss& task, Cpu) {
  cpu::WithReal(task.gating.dtype, [&](auto real) { Balance<decltype(real)>(task); });
}

void Run(const LogitGradient& task, Cpu) {
  cpu::WithReal(task.gating.dtype, [&](auto real) { Backprop<decltype(real)>(task); });
}

}  // namespace paddle_moe
