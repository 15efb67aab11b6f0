#include "bindings/lora_pass.h"

namespace paddle_moe {

LowRankTerm LoraPass::ForwardTerm(Rows input, int32_t width, void* kept) {
  if (operands_.rank == 0) return {};
  return {NarrowedInput(input, kept), {operands_.lora_b, width}};
}

LowRankTerm LoraPass::BackwardTerm(Rows output_grads, int32_t width) {
  if (operands_.rank == 0) return {};
  return {NarrowedGrads(output_grads), {operands_.lora_a, width, /*transposed=*/true}};
}

void LoraPass::GradientOfB(Rows output_grads, const void* kept, const void* row_scores,
                           void* b_grads) {
  if (!b_grads || has_b_grads_ || (!kept && groups_.max_rows > 0)) return;
  Rows narrowed{kept, operands_.rank};
  if (row_scores) {
    void* scored = NewRows(narrowed_input_);
    device_.Launch(ScoreRows{device_.LayerType(dtype_), groups_, narrowed, row_scores, scored});
    narrowed.data = scored;
  }
  const NarrowWeightGradient gradient =
      OuterProducts(output_grads, narrowed, /*transposed=*/true, b_grads);
  has_b_grads_ = true;
  if (narrowed_grads_.defined()) return device_.Launch(gradient);
  device_.Launch(BackpropFactor{NarrowingGrads(output_grads), gradient});
}

void LoraPass::Gradients(Rows input, Rows output_grads, const ProductGrads& grads) {
  if (grads.lora_b && !has_b_grads_) {
    GradientOfB(output_grads, NarrowedInput(input, nullptr).data, nullptr, grads.lora_b);
  }
  if (!grads.lora_a) return;
  device_.Launch(
      OuterProducts(input, NarrowedGrads(output_grads), /*transposed=*/false, grads.lora_a));
}

Rows LoraPass::NarrowedInput(Rows input, void* output) {
  if (!output) output = NewRows(narrowed_input_);
  device_.Launch(Narrowing(input, {operands_.lora_a, operands_.rank}, output));
  return {output, operands_.rank};
}

// Both the input's gradient and A's need these, so they are worked out once.
Rows LoraPass::NarrowedGrads(Rows output_grads) {
  if (!narrowed_grads_.defined()) device_.Launch(NarrowingGrads(output_grads));
  return {Data(narrowed_grads_), operands_.rank};
}

void* LoraPass::NewRows(Tensor& owner) const {
  owner = device_.Empty({groups_.max_rows, operands_.rank}, dtype_);
  return Data(owner);
}

NarrowProject LoraPass::Narrowing(Rows input, Weights factor, void* output) const {
  return {{.dtype = device_.LayerType(dtype_),
           .groups = groups_,
           .input = input,
           .weights = factor,
           .output = output}};
}

NarrowProject LoraPass::NarrowingGrads(Rows output_grads) {
  return Narrowing(output_grads, {operands_.lora_b, operands_.rank, /*transposed=*/true},
                   NewRows(narrowed_grads_));
}

NarrowWeightGradient LoraPass::OuterProducts(Rows tokens, Rows rows, bool transposed,
                                             void* output) const {
  return {{.dtype = device_.LayerType(dtype_),
           .groups = groups_,
           .tokens = tokens,
           .rows = rows,
           .output = output,
           .transposed = transposed}};
}

}  // namespace paddle_moe
