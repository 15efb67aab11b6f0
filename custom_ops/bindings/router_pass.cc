#include "bindings/router_pass.h"

#include <cmath>

#include "kernels/gemm.h"
#include "kernels/random.h"
#include "kernels/reduce.h"
#include "kernels/route_tokens.h"

namespace paddle_moe {

void RouterPass::Forward(Decision decision, const SortSlots* sort) const {
  const Tensor passing_logits = ScratchIf(!decision.logits, gating_.num_experts);
  if (!decision.logits) decision.logits = Data(passing_logits);
  Choose(decision, sort);
  if (!NeedsStatistics()) return;
  device_.Launch(CountChoices{StatisticsOf(decision)});
  device_.Launch(SumTokenTerms{StatisticsOf(decision)});
}

void RouterPass::Choose(const Decision& decision, const SortSlots* sort) const {
  const int32_t num_experts = gating_.num_experts;
  Tensor noisy;
  const Project product{.dtype = gating_.dtype,
                        .groups = all_tokens(),
                        .input = NoisyInput(noisy),
                        .weights = {in_.operands.weight, num_experts},
                        .output = decision.logits,
                        .wide_output = true};

  const Tensor keys = ScratchIf(in_.selection_bias || gating_.top_groups < gating_.num_groups,
                                num_experts + gating_.num_groups);
  const ChooseExperts choice{.gating = gating_,
                             .logits = decision.logits,
                             .logit_bias = in_.operands.bias,
                             .selection_bias = in_.selection_bias,
                             .mask = in_.mask,
                             .keys = Data(keys),
                             .ids = decision.ids,
                             .scores = decision.scores,
                             .loss = decision.loss,
                             .counts = NeedsStatistics() ? decision.counts : nullptr};
  device_.Launch(RouteTokens{product, choice, sort});
}

RouterStatistics RouterPass::StatisticsOf(const Decision& decision) const {
  return {gating_,       decision.logits, decision.ids, decision.counts,
          decision.loss, in_.tally,       nullptr};
}

void RouterPass::Backward(const Decision& decision, const void* score_grads, Reals loss_grad,
                          const RouterGrads& grads) const {
  const auto [room, logit_grads, token_bytes] =
      device_.EmptyPair(phi::SizeOf(in_.dtype) * gating_.num_tokens * gating_.num_experts,
                        sizeof(int32_t) * gating_.num_tokens);
  auto* real_tokens = reinterpret_cast<int32_t*>(token_bytes);
  device_.Launch(LogitGradient{.gating = gating_,
                               .logits = decision.logits,
                               .counts = decision.counts,
                               .ids = decision.ids,
                               .scores = decision.scores,
                               .score_grads = score_grads,
                               .loss_grad = in_.loss_scale.data ? in_.loss_scale : loss_grad,
                               .logit_grads = logit_grads,
                               .real_tokens = real_tokens});
  const Rows rows{logit_grads, gating_.num_experts};
  if (grads.operands.bias) SumOverTokens(rows, grads.operands.bias);
  if (grads.operands.weight) {
    Tensor noisy;
    Rows tokens = NoisyInput(noisy);
    tokens.index = real_tokens;  // Zero times a NaN in the padding would be NaN.
    device_.Launch(WeightGradient{.dtype = gating_.dtype,
                                  .groups = all_tokens(),
                                  .tokens = tokens,
                                  .rows = rows,
                                  .output = grads.operands.weight});
  }
  if (grads.x) {
    device_.Launch(Project{.dtype = gating_.dtype,
                           .groups = all_tokens(),
                           .input = rows,
                           .weights = {in_.operands.weight, in_.d_model, /*transposed=*/true},
                           .output = grads.x});
    if (in_.seed) AddNoise(grads.x, grads.x);
  }
}

Rows RouterPass::NoisyInput(Tensor& room) const {
  if (!in_.seed) return {in_.x, in_.d_model};
  room = device_.Empty({gating_.num_tokens, in_.d_model}, in_.dtype);
  AddNoise(in_.x, Data(room));
  return {Data(room), in_.d_model};
}

void RouterPass::AddNoise(const void* from, void* to) const {
  const int64_t size = int64_t{gating_.num_tokens} * in_.d_model;
  device_.Launch(Jitter{gating_.dtype, in_.seed, in_.part * size, in_.jitter, from, to, size});
}

Tensor RouterPass::ScratchIf(bool needed, int32_t width) const {
  return needed ? device_.Empty({gating_.num_tokens, width}, Widened(in_.dtype)) : Tensor();
}

// In two steps, since one sum over all the tokens would keep a single block busy.
void RouterPass::SumOverTokens(Rows logit_grads, void* sum) const {
  const int32_t runs = std::max<int32_t>(1, std::sqrt(gating_.num_tokens));
  const Tensor parts = device_.Empty({runs, logit_grads.width}, in_.dtype);
  device_.Launch(BiasGradient{
      gating_.dtype, {nullptr, runs, gating_.num_tokens}, logit_grads, nullptr, Data(parts)});
  device_.Launch(BiasGradient{
      gating_.dtype, {nullptr, 1, runs}, {Data(parts), logit_grads.width}, nullptr, sum});
}

}  // namespace paddle_moe
