#include "bindings/lora_pass.h"

#include "kernels/narrow.h"

namespace paddle_moe {

LowRankTerm LoraPass::ForwardTerm(Rows input, int32_t width, void* kept) {
  if (operands_.rank == 0) return {};
  return {NarrowedInput(input, kept), {operands_.lora_b, width}};
}

LowRankTerm LoraPass::BackwardTerm(Rows output_grads, int32_t width) {
  if (operands_.rank == 0) return {};
  return {NarrowedGrads(output_grads), {operands_.lora_a, width, /*transposed=*/true}};
}

void LoraPass::Gradients(Rows input, Rows output_grads, const ProductGrads& grads, void* kept) {
  if (grads.lora_a) SumOuterProducts(input, NarrowedGrads(output_grads), grads.lora_a);
  if (grads.lora_b) {
    const Rows narrowed = kept ? Rows{kept, operands_.rank} : NarrowedInput(input, nullptr);
    SumOuterProducts(narrowed, output_grads, grads.lora_b);
  }
}

Rows LoraPass::NarrowedInput(Rows input, void* output) {
  if (!output) output = NewRows(narrowed_input_);
  Narrow(input, {operands_.lora_a, operands_.rank}, output);
  return {output, operands_.rank};
}

// Both the input's gradient and A's need these, so they are worked out once.
Rows LoraPass::NarrowedGrads(Rows output_grads) {
  if (!narrowed_grads_.defined()) {
    Narrow(output_grads, {operands_.lora_b, operands_.rank, /*transposed=*/true},
           NewRows(narrowed_grads_));
  }
  return {Data(narrowed_grads_), operands_.rank};
}

void* LoraPass::NewRows(Tensor& owner) const {
  owner = device_.Empty({groups_.max_rows, operands_.rank}, dtype_);
  return Data(owner);
}

void LoraPass::Narrow(Rows input, Weights factor, void* output) const {
  device_.Launch(NarrowProject{{.dtype = device_.LayerType(dtype_),
                                .groups = groups_,
                                .input = input,
                                .weights = factor,
                                .output = output}});
}

// left^T @ right for each group. The kernel can gather only its first operand.
void LoraPass::SumOuterProducts(Rows left, Rows right, void* output) const {
  const bool swaps = right.index != nullptr;
  device_.Launch(NarrowWeightGradient{{.dtype = device_.LayerType(dtype_),
                                       .groups = groups_,
                                       .tokens = swaps ? right : left,
                                       .rows = swaps ? left : right,
                                       .output = output,
                                       .transposed = swaps}});
}

}  // namespace paddle_moe
