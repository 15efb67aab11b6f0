#include "bindings/expert_pass.h"

#include "kernels/gemm.h"
#include "kernels/reduce.h"
#include "kernels/routing.h"

namespace paddle_moe {

ExpertPass::ExpertPass(const Device& device, const ExpertInputs& inputs, const Tensor& ids,
                       Activation activation)
    : device_(device),
      in_(inputs),
      ids_(ids),
      activation_(activation),
      dtype_(device.LayerType(inputs.x.dtype())),
      num_experts_(inputs.down_weight.dims()[0]),
      d_hidden_(inputs.down_weight.dims()[1]),
      d_model_(inputs.down_weight.dims()[2]),
      d_up_(inputs.up_weight.dims()[2]),
      top_k_(ids.shape().back()),
      num_slots_(ids.numel()) {}

ExpertPass::ExpertPass(const Device& device, const ExpertInputs& inputs, const Tensor& ids,
                       Activation activation, int32_t num_rows)
    : ExpertPass(device, inputs, ids, activation) {
  num_rows_ = num_rows;
  layout_ = device_.Empty({(score_words() + 1) * num_rows_ + num_slots_ + num_experts_ + 1},
                          DataType::INT32);
  device_.Launch(SortSlots{.slots = AsSlots(ids_, num_experts_),
                           .top_k = top_k_,
                           .offsets = offsets(),
                           .row_tokens = {row_tokens()},
                           .slot_rows = slot_rows(),
                           .scores = AsReals(in_.scores),
                           .row_scores = {row_scores(), dtype_ == DType::kFloat64}});
}

ExpertPass::ExpertPass(const Device& device, const ExpertInputs& inputs, const Tensor& ids,
                       Activation activation, const Tensor& layout)
    : ExpertPass(device, inputs, ids, activation) {
  num_rows_ = (layout.numel() - num_slots_ - num_experts_ - 1) / (score_words() + 1);
  layout_ = layout;
}

Tensor ExpertPass::NewPreActivation(bool needed) const {
  return device_.EmptyIf(needed, {num_rows_, d_up_}, in_.x.dtype());
}

Tensor ExpertPass::Forward(const Tensor& pre_activation) const {
  const Tensor activated = ProjectUp(pre_activation), rows = NewRows(d_model_);
  device_.Launch(Project{.dtype = dtype_,
                         .groups = groups(),
                         .input = {Data(activated), d_hidden_},
                         .weights = {Data(in_.down_weight), d_model_},
                         .bias = Data(in_.down_bias),
                         .output = Data(rows)});
  const Tensor y = device_.Empty(in_.x.shape(), in_.x.dtype());
  SumOverSlots(rows, Data(in_.scores), nullptr, y);
  return y;
}

void ExpertPass::Backward(const Tensor& y_grad, Tensor pre_activation, const ExpertGrads& grads,
                          const ThroughScores& through_scores) const {
  if (!Data(pre_activation)) {  // The forward pass did not expect a backward one.
    pre_activation = NewPreActivation(true);
    ProjectUp(pre_activation);
  }
  const Tensor pre_activation_grads = BackpropDown(ByToken(y_grad), pre_activation, grads);
  const Tensor x_grad_so_far = through_scores ? through_scores(grads.scores) : Tensor();
  BackpropUp({Data(pre_activation_grads), d_up_}, x_grad_so_far, grads);
}

Tensor ExpertPass::ProjectUp(const Tensor& pre_activation) const {
  const Tensor activated = NewRows(d_hidden_);
  device_.Launch(ProjectAndActivate{.dtype = dtype_,
                                    .groups = groups(),
                                    .input = ByToken(in_.x),
                                    .weights = {Data(in_.up_weight), d_up_},
                                    .bias = Data(in_.up_bias),
                                    .activation = activation_,
                                    .pre_activation = Data(pre_activation),
                                    .activated = Data(activated)});
  return activated;
}

Tensor ExpertPass::BackpropDown(Rows y_grads, const Tensor& pre_activation,
                                const ExpertGrads& grads) const {
  const int32_t num_parts = CeilDiv(d_hidden_, kScorePartWidth);
  const Tensor pre_activation_grads = NewRows(d_up_), scored_activated = NewRows(d_hidden_);
  const Tensor score_grad_parts = device_.Empty({num_rows_, num_parts}, in_.scores.dtype());
  device_.Launch(
      BackpropActivation{.dtype = dtype_,
                         .groups = groups(),
                         .output_grads = y_grads,
                         .weights = {Data(in_.down_weight), d_hidden_, /*transposed=*/true},
                         .activation = activation_,
                         .pre_activation = Data(pre_activation),
                         .row_scores = row_scores(),
                         .pre_activation_grads = Data(pre_activation_grads),
                         .scored_activated = Data(scored_activated),
                         .score_grad_parts = Data(score_grad_parts)});
  if (Data(grads.scores)) {
    device_.Launch(ScoreGradient{.dtype = dtype_,
                                 .slots = AsSlots(ids_, num_experts_),
                                 .top_k = top_k_,
                                 .slot_rows = slot_rows(),
                                 .parts = Data(score_grad_parts),
                                 .num_parts = num_parts,
                                 .output_grads = {y_grads.data, d_model_},
                                 .bias = Data(in_.down_bias),
                                 .score_grads = Data(grads.scores)});
  }
  if (Data(grads.down_bias)) {
    device_.Launch(BiasGradient{dtype_, groups(), y_grads, row_scores(), Data(grads.down_bias)});
  }
  if (Data(grads.down_weight)) {
    device_.Launch(WeightGradient{.dtype = dtype_,
                                  .groups = groups(),
                                  .tokens = y_grads,
                                  .rows = {Data(scored_activated), d_hidden_},
                                  .output = Data(grads.down_weight),
                                  .transposed = true,
                                  .adds = grads.adds_to_weights});
  }
  return pre_activation_grads;
}

void ExpertPass::BackpropUp(Rows pre_activation_grads, const Tensor& x_grad_so_far,
                            const ExpertGrads& grads) const {
  if (Data(grads.up_weight)) {
    device_.Launch(WeightGradient{.dtype = dtype_,
                                  .groups = groups(),
                                  .tokens = ByToken(in_.x),
                                  .rows = pre_activation_grads,
                                  .output = Data(grads.up_weight),
                                  .adds = grads.adds_to_weights,
                                  .row_sums = Data(grads.up_bias)});
  } else if (Data(grads.up_bias)) {
    device_.Launch(
        BiasGradient{dtype_, groups(), pre_activation_grads, nullptr, Data(grads.up_bias)});
  }
  if (Data(grads.x)) {
    const Tensor rows = NewRows(d_model_);
    device_.Launch(Project{.dtype = dtype_,
                           .groups = groups(),
                           .input = pre_activation_grads,
                           .weights = {Data(in_.up_weight), d_model_, /*transposed=*/true},
                           .output = Data(rows)});
    SumOverSlots(rows, nullptr, Data(x_grad_so_far), grads.x);
  }
}

void ExpertPass::SumOverSlots(const Tensor& rows, const void* scores, const void* addend,
                              const Tensor& output) const {
  device_.Launch(Combine{.dtype = dtype_,
                         .num_tokens = num_slots_ / top_k_,
                         .top_k = top_k_,
                         .width = d_model_,
                         .rows = Data(rows),
                         .slot_rows = slot_rows(),
                         .scores = scores,
                         .addend = addend,
                         .output = Data(output)});
}

}  // namespace paddle_moe
