#include "bindings/router_pass.h"

#include <cmath>

#include "kernels/gemm.h"
#include "kernels/random.h"
#include "kernels/reduce.h"

namespace paddle_moe {

Decision RouterPass::Forward(const Tensor& selection_bias, const Tensor& mask,
                             const Tensor& tally) const {
  const int32_t num_tokens = gating_.num_tokens, num_experts = gating_.num_experts;
  const DataType wide = Widened(in_.x.dtype());
  const Tensor x = NoisyInput(), logits = device_.Empty({num_tokens, num_experts}, wide);
  device_.Launch(Project{.dtype = gating_.dtype,
                         .groups = all_tokens(),
                         .input = {Data(x), d_model()},
                         .weights = {Data(in_.weight), num_experts},
                         .output = Data(logits),
                         .wide_output = true});

  const bool reviews = gating_.HasLoss() || Data(tally);
  const Shape slots = WithWidth(x.shape(), gating_.top_k);
  const Decision decision{
      .ids = device_.Empty(slots, DataType::INT64),
      .scores = device_.Empty(slots, wide),
      .logits = gating_.BackwardNeedsLogits() ? logits : device_.Empty({0, 0}, wide),
      .counts = device_.EmptyIf(reviews, {gating_.NumCounts()}, DataType::INT32),
      .loss = device_.Empty({}, wide)};
  const Tensor keys = Data(selection_bias) || gating_.top_groups < gating_.num_groups
                          ? device_.Empty({num_tokens, num_experts + gating_.num_groups}, wide)
                          : Tensor();
  device_.Launch(ChooseExperts{.gating = gating_,
                               .logits = Data(logits),
                               .logit_bias = Data(in_.bias),
                               .selection_bias = Data<float>(selection_bias),
                               .mask = Data<bool>(mask),
                               .keys = Data(keys),
                               .ids = Data<int64_t>(decision.ids),
                               .scores = Data(decision.scores),
                               .loss = Data(decision.loss),
                               .counts = Data<int32_t>(decision.counts)});
  if (reviews) {
    device_.Launch(ReviewChoices{gating_, Data(logits), Data<int64_t>(decision.ids),
                                 Data<int32_t>(decision.counts), Data(decision.loss),
                                 Data<double>(tally)});
  }
  return decision;
}

void RouterPass::Backward(const Decision& decision, const Tensor& score_grads,
                          const Tensor& loss_grad, const RouterInputs& grads) const {
  const Tensor logit_grads =
      device_.Empty({gating_.num_tokens, gating_.num_experts}, in_.x.dtype());
  device_.Launch(LogitGradient{.gating = gating_,
                               .logits = Data(decision.logits),
                               .counts = Data<int32_t>(decision.counts),
                               .ids = Data<int64_t>(decision.ids),
                               .scores = Data(decision.scores),
                               .score_grads = Data(score_grads),
                               .loss_grad = AsReals(loss_grad),
                               .logit_grads = Data(logit_grads)});
  const Rows rows{Data(logit_grads), gating_.num_experts};
  if (Data(grads.bias)) SumOverTokens(rows, grads.bias);
  if (Data(grads.weight)) {
    const Tensor x = NoisyInput();
    device_.Launch(WeightGradient{.dtype = gating_.dtype,
                                  .groups = all_tokens(),
                                  .tokens = {Data(x), d_model()},
                                  .rows = rows,
                                  .output = Data(grads.weight)});
  }
  if (Data(grads.x)) {
    device_.Launch(Project{.dtype = gating_.dtype,
                           .groups = all_tokens(),
                           .input = rows,
                           .weights = {Data(in_.weight), d_model(), /*transposed=*/true},
                           .output = Data(grads.x)});
    if (Data(seed_)) AddNoise(grads.x, grads.x);
  }
}

// Made anew from the seed for the backward pass, and not kept.
Tensor RouterPass::NoisyInput() const {
  if (!Data(seed_)) return in_.x;
  const Tensor noisy = device_.Empty(in_.x.shape(), in_.x.dtype());
  AddNoise(in_.x, noisy);
  return noisy;
}

void RouterPass::AddNoise(const Tensor& from, const Tensor& to) const {
  device_.Launch(
      Jitter{gating_.dtype, Data<int64_t>(seed_), jitter_, Data(from), Data(to), to.numel()});
}

// In two steps, since one sum over all the tokens would keep a single block busy.
void RouterPass::SumOverTokens(Rows logit_grads, const Tensor& sum) const {
  const int32_t runs = std::max<int32_t>(1, std::sqrt(gating_.num_tokens));
  const Tensor parts = device_.Empty({runs, logit_grads.width}, sum.dtype());
  device_.Launch(BiasGradient{
      gating_.dtype, {nullptr, runs, gating_.num_tokens}, logit_grads, nullptr, Data(parts)});
  device_.Launch(BiasGradient{
      gating_.dtype, {nullptr, 1, runs}, {Data(parts), logit_grads.width}, nullptr, Data(sum)});
}

}  // namespace paddle_moe
