#include "bindings/expert_pass.h"

#include "kernels/gemm.h"
#include "kernels/reduce.h"
#include "kernels/routing.h"

namespace paddle_moe {
namespace {

// A layout holds each row's score, each row's token, each slot's row, and the groups' offsets.
int64_t ScoreWords(const ExpertWeights& weights) {
  return weights.dtype == DataType::FLOAT64 ? 2 : 1;
}

}  // namespace

int64_t LayoutWords(const ExpertWeights& weights, int32_t num_slots, int32_t num_rows) {
  return (ScoreWords(weights) + 1) * num_rows + num_slots + weights.num_experts + 1;
}

int32_t RowsInLayout(const ExpertWeights& weights, int32_t num_slots, int64_t words) {
  return (words - LayoutWords(weights, num_slots, 0)) / (ScoreWords(weights) + 1);
}

int32_t* ExpertPass::row_tokens() const {
  return kept_.layout + ScoreWords(weights_) * batch_.num_rows;
}

Tensor ExpertPass::Forward(const Shape& shape) const {
  const bool is_wide = dtype_ == DType::kFloat64;
  device_.Launch(SortSlots{.slots = slots(),
                           .top_k = batch_.top_k,
                           .offsets = offsets(),
                           .row_tokens = {row_tokens()},
                           .slot_rows = slot_rows(),
                           .scores = {batch_.scores, is_wide},
                           .row_scores = {row_scores(), is_wide}});
  const auto [room, rows, activated] =
      device_.EmptyPair(RowsBytes(weights_.d_model), RowsBytes(weights_.d_hidden));
  ProjectUp(kept_.pre_activation, activated);
  LoraPass lora = Lora(weights_.down);
  device_.Launch(
      Project{.dtype = dtype_,
              .groups = groups(),
              .input = {activated, weights_.d_hidden},
              .weights = {weights_.down.weight, weights_.d_model},
              .low_rank = lora.ForwardTerm({activated, weights_.d_hidden}, weights_.d_model),
              .bias = weights_.down.bias,
              .output = rows});
  const Tensor y = device_.Empty(shape, weights_.dtype);
  SumOverSlots(rows, batch_.scores, nullptr, Data(y));
  return y;
}

void ExpertPass::Backward(const void* y_grad, const ExpertGrads& grads,
                          const ThroughScores& through_scores) const {
  Tensor recomputed;
  void* pre_activation = kept_.pre_activation;
  if (!pre_activation) {
    recomputed = NewRows(weights_.d_up());
    pre_activation = Data(recomputed);
    ProjectUp(pre_activation, Data(NewRows(weights_.d_hidden)));
  }
  const Tensor pre_activation_grads = BackpropDown(ByToken(y_grad), pre_activation, grads);
  const Tensor x_grad_so_far = through_scores ? through_scores() : Tensor();
  BackpropUp({Data(pre_activation_grads), weights_.d_up()}, Data(x_grad_so_far), grads);
}

void ExpertPass::ProjectUp(void* pre_activation, void* activated) const {
  LoraPass lora = Lora(weights_.up);
  device_.Launch(ProjectAndActivate{
      .dtype = dtype_,
      .groups = groups(),
      .input = ByToken(batch_.x),
      .weights = {weights_.up.weight, weights_.d_up()},
      .low_rank = lora.ForwardTerm(ByToken(batch_.x), weights_.d_up(), kept_.narrowed_x),
      .bias = weights_.up.bias,
      .activation = weights_.activation,
      .pre_activation = pre_activation,
      .activated = activated});
}

Tensor ExpertPass::BackpropDown(Rows y_grads, const void* pre_activation,
                                const ExpertGrads& grads) const {
  const int32_t num_parts = CeilDiv(weights_.d_hidden, kScorePartWidth);
  const Tensor pre_activation_grads = NewRows(weights_.d_up());
  const auto [room, scored_activated, score_grad_parts] =
      device_.EmptyPair(RowsBytes(weights_.d_hidden),
                        phi::SizeOf(Widened(weights_.dtype)) * batch_.num_rows * num_parts);
  LoraPass lora = Lora(weights_.down);
  device_.Launch(
      BackpropActivation{.dtype = dtype_,
                         .groups = groups(),
                         .output_grads = y_grads,
                         .weights = {weights_.down.weight, weights_.d_hidden, /*transposed=*/true},
                         .low_rank = lora.BackwardTerm(y_grads, weights_.d_hidden),
                         .activation = weights_.activation,
                         .pre_activation = pre_activation,
                         .row_scores = row_scores(),
                         .pre_activation_grads = Data(pre_activation_grads),
                         .scored_activated = scored_activated,
                         .score_grad_parts = score_grad_parts});
  if (grads.scores) {
    device_.Launch(ScoreGradient{.dtype = dtype_,
                                 .slots = slots(),
                                 .top_k = batch_.top_k,
                                 .slot_rows = slot_rows(),
                                 .parts = score_grad_parts,
                                 .num_parts = num_parts,
                                 .output_grads = {y_grads.data, weights_.d_model},
                                 .bias = weights_.down.bias,
                                 .score_grads = grads.scores});
  }
  if (grads.down.bias) {
    device_.Launch(BiasGradient{dtype_, groups(), y_grads, row_scores(), grads.down.bias});
  }
  if (grads.down.weight) {
    device_.Launch(WeightGradient{.dtype = dtype_,
                                  .groups = groups(),
                                  .tokens = y_grads,
                                  .rows = {scored_activated, weights_.d_hidden},
                                  .output = grads.down.weight,
                                  .transposed = true,
                                  .adds = grads.down.adds_to_weight});
  }
  lora.Gradients({scored_activated, weights_.d_hidden}, y_grads, grads.down);
  return pre_activation_grads;
}

void ExpertPass::BackpropUp(Rows pre_activation_grads, const void* x_grad_so_far,
                            const ExpertGrads& grads) const {
  if (grads.up.weight) {
    device_.Launch(WeightGradient{.dtype = dtype_,
                                  .groups = groups(),
                                  .tokens = ByToken(batch_.x),
                                  .rows = pre_activation_grads,
                                  .output = grads.up.weight,
                                  .adds = grads.up.adds_to_weight,
                                  .row_sums = grads.up.bias});
  } else if (grads.up.bias) {
    device_.Launch(BiasGradient{dtype_, groups(), pre_activation_grads, nullptr, grads.up.bias});
  }
  LoraPass lora = Lora(weights_.up);
  lora.Gradients(ByToken(batch_.x), pre_activation_grads, grads.up, kept_.narrowed_x);
  if (grads.x) {
    const Tensor rows = NewRows(weights_.d_model);
    device_.Launch(Project{.dtype = dtype_,
                           .groups = groups(),
                           .input = pre_activation_grads,
                           .weights = {weights_.up.weight, weights_.d_model, /*transposed=*/true},
                           .low_rank = lora.BackwardTerm(pre_activation_grads, weights_.d_model),
                           .output = Data(rows)});
    SumOverSlots(Data(rows), nullptr, x_grad_so_far, grads.x);
  }
}

void ExpertPass::SumOverSlots(const void* rows, const void* scores, const void* addend,
                              void* output) const {
  device_.Launch(Combine{.dtype = dtype_,
                         .num_tokens = batch_.num_slots / batch_.top_k,
                         .top_k = batch_.top_k,
                         .width = weights_.d_model,
                         .rows = rows,
                         .slot_rows = slot_rows(),
                         .scores = scores,
                         .addend = addend,
                         .output = output});
}

}  // namespace paddle_moe
