// LoRA's share of one product, input @ (weight + A @ B), in one direction. The weights are never
// merged: rows are narrowed to the rank by one factor, and the other joins the product's own
// kernel.
#pragma once

#include "bindings/weights.h"
#include "kernels/narrow.h"

namespace paddle_moe {

// Without an adapter it does nothing. A term is valid for as long as this object lives.
class LoraPass {
 public:
  LoraPass(const Device& device, DataType dtype, Groups groups, const ProductOperands& operands)
      : device_(device), dtype_(dtype), groups_(groups), operands_(operands) {}

  // (input @ A) @ B, of the given width. input @ A goes to `kept`, if that is given.
  LowRankTerm ForwardTerm(Rows input, int32_t width, void* kept = nullptr);

  // (output_grads @ B^T) @ A^T, of the given width.
  LowRankTerm BackwardTerm(Rows output_grads, int32_t width);

  // B's gradient, from what `ForwardTerm` kept, times each row's score if those are given. Called
  // ahead of the other two, it does their reading of `output_grads` as well.
  void GradientOfB(Rows output_grads, const void* kept, const void* row_scores, void* b_grads);

  // Those of A and B that are wanted and still missing.
  void Gradients(Rows input, Rows output_grads, const ProductGrads& grads);

 private:
  Rows NarrowedInput(Rows input, void* output);
  Rows NarrowedGrads(Rows output_grads);
  void* NewRows(Tensor& owner) const;
  NarrowProject Narrowing(Rows input, Weights factor, void* output) const;
  NarrowProject NarrowingGrads(Rows output_grads);
  NarrowWeightGradient OuterProducts(Rows tokens, Rows rows, bool transposed, void* output) const;

  const Device& device_;
  DataType dtype_;
  Groups groups_;
  ProductOperands operands_;
  Tensor narrowed_input_, narrowed_grads_;
  bool has_b_grads_ = false;
};

}  // namespace paddle_moe
