// LoRA's share of one product, input @ (weight + A @ B), in one direction. The weights are never
// merged: rows are narrowed to the rank by one factor, and the other joins the product's own
// kernel.
#pragma once

#include "bindings/weights.h"
#include "kernels/gemm.h"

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

  // Those of A and B that are wanted. At most one of the two operands has an index.
  void Gradients(Rows input, Rows output_grads, const ProductGrads& grads, void* kept = nullptr);

 private:
  Rows NarrowedInput(Rows input, void* output);
  Rows NarrowedGrads(Rows output_grads);
  void* NewRows(Tensor& owner) const;
  void Narrow(Rows input, Weights factor, void* output) const;
  void SumOuterProducts(Rows left, Rows right, void* output) const;

  const Device& device_;
  DataType dtype_;
  Groups groups_;
  ProductOperands operands_;
  Tensor narrowed_input_, narrowed_grads_;
};

}  // namespace paddle_moe
