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
  Sort();
  const Tensor y = device_.Empty(shape, weights_.dtype);
  ForwardOnceSorted(Data(y));
  return y;
}

void ExpertPass::ForwardOnceSorted(void* y) const {
  const ForwardRows rows = NewForwardRows();
  RunExperts(rows);
  device_.Launch(SumOverSlots(rows.outputs, /*is_scored=*/true, y));
}

void ExpertPass::Backward(const void* y_grad, const ExpertGrads& grads,
                          const ThroughScores& through_scores) const {
  BackwardRows rows = NewBackwardRows();
  LoraPass down_lora = Lora(weights_.down), up_lora = Lora(weights_.up);
  down_lora.GradientOfB(ByToken(y_grad), kept_.narrowed_activated, row_scores(), grads.down.lora_b);
  BackpropDown(y_grad, rows, down_lora);
  if (grads.scores) ScoreGradients(y_grad, rows, grads.scores);
  DownGradients(y_grad, rows, down_lora, grads.down);
  rows.room.reset();
  const Tensor x_grad_so_far = through_scores ? through_scores() : Tensor();
  UpGradients(rows, up_lora, grads.up);
  if (!grads.x) return;
  const Tensor x_grad_rows = NewRows(weights_.d_model);
  BackpropUp(rows, up_lora, Data(x_grad_rows));
  Combine sum = SumOverSlots(Data(x_grad_rows), /*is_scored=*/false, grads.x);
  sum.addend = Data(x_grad_so_far);
  device_.Launch(sum);
}

ExpertPass ExpertPass::Only(const int32_t* offsets) const {
  ExpertPass part = *this;
  part.groups_.offsets = offsets;
  return part;
}

Combine ExpertPass::SumOverSlots(const void* rows, bool is_scored, void* output) const {
  return {.dtype = dtype_,
          .num_tokens = num_tokens(),
          .top_k = batch_.top_k,
          .width = weights_.d_model,
          .rows = rows,
          .slot_rows = slot_rows(),
          .scores = is_scored ? batch_.scores : nullptr,
          .output = output};
}

SortSlots ExpertPass::Sorting() const {
  const bool is_wide = dtype_ == DType::kFloat64;
  return {.slots = slots(),
          .top_k = batch_.top_k,
          .offsets = offsets(),
          .row_tokens = {row_tokens()},
          .slot_rows = slot_rows(),
          .scores = {batch_.scores, is_wide},
          .row_scores = {row_scores(), is_wide}};
}

ForwardRows ExpertPass::NewForwardRows() const {
  const auto [room, outputs, activated] =
      device_.EmptyPair(RowsBytes(weights_.d_model), RowsBytes(weights_.d_hidden));
  return {room, activated, outputs};
}

void ExpertPass::RunExperts(const ForwardRows& rows) const {
  const ProjectAndActivate up = ProjectUp(kept_.pre_activation, rows.activated);
  const Rows activated{rows.activated, weights_.d_hidden};
  LoraPass lora = Lora(weights_.down);
  const Project task{
      .dtype = dtype_,
      .groups = groups_,
      .input = activated,
      .weights = weights_.down.Forward(weights_.d_model),
      .low_rank = lora.ForwardTerm(activated, weights_.d_model, kept_.narrowed_activated),
      .bias = weights_.down.bias,
      .output = rows.outputs,
      .follows = &up};
  if (!weights_.fp8) return device_.Launch(task);
  device_.Launch(
      InFp8<Project>{task, Fp8Rows(rows.activated, weights_.d_hidden), fp8_weights().down.forward});
}

ProjectAndActivate ExpertPass::ProjectUp(void* pre_activation, void* activated) const {
  LoraPass lora = Lora(weights_.up);
  const ProjectAndActivate task{
      .dtype = dtype_,
      .groups = groups_,
      .input = ByToken(batch_.x),
      .weights = weights_.up.Forward(weights_.d_up()),
      .low_rank = lora.ForwardTerm(ByToken(batch_.x), weights_.d_up(), kept_.narrowed_x),
      .bias = weights_.up.bias,
      .activation = weights_.activation,
      .pre_activation = pre_activation,
      .activated = activated};
  if (weights_.fp8) {
    const auto x = InFp8Form(batch_.x);
    device_.Launch(InFp8<ProjectAndActivate>{task, x.form, fp8_weights().up.forward,
                                             Fp8Rows(activated, weights_.d_hidden)});
  } else {
    device_.Launch(task);
  }
  return task;
}

BackwardRows ExpertPass::NewBackwardRows() const {
  Tensor recomputed;
  if (!kept_.pre_activation) {
    recomputed = NewRows(weights_.d_up());
    ProjectUp(Data(recomputed), Data(NewRows(weights_.d_hidden)));
  }
  const Tensor pre_activation_grads = NewRows(weights_.d_up());
  const auto [room, scored_activated, score_grad_parts] =
      device_.EmptyPair(RowsBytes(weights_.d_hidden),
                        phi::SizeOf(Widened(weights_.dtype)) * batch_.num_rows * NumScoreParts());
  const int64_t fp8_bytes = Fp8RowsBytes(batch_.num_rows, weights_.d_up());
  const Tensor fp8 = weights_.fp8 ? device_.Empty({fp8_bytes}, DataType::UINT8) : Tensor();
  return {recomputed, pre_activation_grads, room, scored_activated, score_grad_parts, fp8};
}

void ExpertPass::BackpropDown(const void* y_grad, const BackwardRows& rows, LoraPass& lora) const {
  const BackpropActivation task{
      .dtype = dtype_,
      .groups = groups_,
      .output_grads = ByToken(y_grad),
      .weights = weights_.down.Backward(weights_.d_hidden),
      .low_rank = lora.BackwardTerm(ByToken(y_grad), weights_.d_hidden),
      .activation = weights_.activation,
      .pre_activation = kept_.pre_activation ? kept_.pre_activation : Data(rows.recomputed),
      .row_scores = row_scores(),
      .pre_activation_grads = Data(rows.pre_activation_grads),
      .scored_activated = rows.scored_activated,
      .score_grad_parts = rows.score_grad_parts};
  if (!weights_.fp8) return device_.Launch(task);
  const auto y_grads = InFp8Form(y_grad);
  device_.Launch(
      InFp8<BackpropActivation>{task, y_grads.form, fp8_weights().down.backward,
                                Fp8Rows(Data(rows.fp8_pre_activation_grads), weights_.d_up())});
}

void ExpertPass::BackpropUp(const BackwardRows& rows, LoraPass& lora, void* x_grad_rows) const {
  const Rows pre_activation_grads{Data(rows.pre_activation_grads), weights_.d_up()};
  const Project task{.dtype = dtype_,
                     .groups = groups_,
                     .input = pre_activation_grads,
                     .weights = weights_.up.Backward(weights_.d_model),
                     .low_rank = lora.BackwardTerm(pre_activation_grads, weights_.d_model),
                     .output = x_grad_rows};
  if (!weights_.fp8) return device_.Launch(task);
  device_.Launch(InFp8<Project>{task, Fp8Rows(Data(rows.fp8_pre_activation_grads), weights_.d_up()),
                                fp8_weights().up.backward});
}

void ExpertPass::ScoreGradients(const void* y_grad, const BackwardRows& rows,
                                void* score_grads) const {
  const auto y_grads = weights_.down.bias ? InLayerType(y_grad) : Tokens<const void*>{y_grad};
  device_.Launch(ScoreGradient{.dtype = dtype_,
                               .slots = slots(),
                               .top_k = batch_.top_k,
                               .slot_rows = slot_rows(),
                               .parts = rows.score_grad_parts,
                               .num_parts = NumScoreParts(),
                               .output_grads = {y_grads.form, weights_.d_model},
                               .bias = weights_.down.bias,
                               .score_grads = score_grads});
}

void ExpertPass::DownGradients(const void* y_grad, const BackwardRows& rows, LoraPass& lora,
                               const ProductGrads& grads) const {
  const auto tokens = InLayerType(y_grad);
  const Rows y_grads = ByToken(tokens.form),
             scored_activated{rows.scored_activated, weights_.d_hidden};
  if (grads.bias) device_.Launch(BiasGradient{dtype_, groups_, y_grads, row_scores(), grads.bias});
  if (grads.weight) {
    SumOverRows({.dtype = dtype_,
                 .groups = groups_,
                 .tokens = y_grads,
                 .rows = scored_activated,
                 .output = grads.weight,
                 .transposed = true,
                 .adds = grads.adds_to_weight});
  }
  lora.GradientOfB(y_grads, kept_.narrowed_activated, row_scores(), grads.lora_b);
  lora.Gradients(scored_activated, y_grads, grads);
}

void ExpertPass::UpGradients(const BackwardRows& rows, LoraPass& lora,
                             const ProductGrads& grads) const {
  const Rows pre_activation_grads{Data(rows.pre_activation_grads), weights_.d_up()};
  if (grads.weight) {
    const auto x = InLayerType(batch_.x);
    SumOverRows({.dtype = dtype_,
                 .groups = groups_,
                 .tokens = ByToken(x.form),
                 .rows = pre_activation_grads,
                 .output = grads.weight,
                 .adds = grads.adds_to_weight,
                 .row_sums = grads.bias});
  } else if (grads.bias) {
    device_.Launch(BiasGradient{dtype_, groups_, pre_activation_grads, nullptr, grads.bias});
  }
  lora.GradientOfB(pre_activation_grads, kept_.narrowed_x, nullptr, grads.lora_b);
  lora.Gradients(ByToken(batch_.x), pre_activation_grads, grads);
}

void ExpertPass::SumOverRows(const WeightGradient& task) const {
  weights_.fp8_gradients ? device_.Launch(Fp8WeightGradient{task}) : device_.Launch(task);
}

ExpertPass::Tokens<Fp8Matrix> ExpertPass::InFp8Form(const void* tokens) const {
  if (batch_.is_fp8) return {Fp8TokensAt(tokens, num_tokens(), weights_.d_model)};
  const Tensor cast = CastTokens(device_, weights_.dtype, tokens, num_tokens(), weights_.d_model);
  return {Fp8TokensAt(Data(cast), num_tokens(), weights_.d_model), cast};
}

ExpertPass::Tokens<const void*> ExpertPass::InLayerType(const void* tokens) const {
  if (!batch_.is_fp8) return {tokens};
  const Tensor expanded = device_.Empty({num_tokens(), weights_.d_model}, weights_.dtype);
  device_.Launch(ExpandRows{dtype_, InFp8Form(tokens).form, Data(expanded)});
  return {Data(expanded), expanded};
}

}  // namespace paddle_moe
