// The experts' weights: the named operands of their two products, checked and ready for a pass.
#pragma once

#include "bindings/gradients.h"
#include "kernels/gemm.h"

namespace paddle_moe {

// How one product's operands are named in a call, and in a message.
struct ProductNames {
  const char *weight, *bias;
  const char *weight_label, *bias_label;
  const char *lora_a = "", *lora_b = "";  // The router has no adapter.
};
constexpr ProductNames kUp{"Up", "UpBias", "up_weight", "up_bias", "UpLoraA", "UpLoraB"};
constexpr ProductNames kDown{"Down",      "DownBias",  "down_weight",
                             "down_bias", "DownLoraA", "DownLoraB"};
constexpr ProductNames kRouter{"Weight", "Bias", "the router's weight", "the router's bias"};

// Quantised weights are told apart by their type and the size of a tile, since exported models have
// no attribute for the format.
struct StoredFormat {
  const char* name;
  WeightFormat format;
  DataType dtype;
};
constexpr StoredFormat kStoredFormats[]{{"fp8", WeightFormat::kFp8, DataType::UINT8},
                                        {"int8", WeightFormat::kInt8, DataType::INT8},
                                        {"int4", WeightFormat::kInt4, DataType::INT8},
                                        {"mxfp4", WeightFormat::kMxfp4, DataType::UINT8}};

// output = input @ (weight + lora_a @ lora_b) + bias
struct ProductOperands {
  const void* weight;            // [E, in, out]; the router's is [in, out].
  const void* bias;              // [E, out], or null
  const void* lora_a = nullptr;  // [E, in, rank]
  const void* lora_b = nullptr;  // [E, rank, out]
  int32_t rank = 0;              // 0 without an adapter.
  WeightFormat format = WeightFormat::kPlain;

  // For a product of this width.
  Weights Forward(int32_t width) const { return {weight, width, /*transposed=*/false, format}; }
  Weights Backward(int32_t width) const { return {weight, width, /*transposed=*/true, format}; }
};

// Null for each that is not wanted.
struct ProductGrads {
  void* weight;
  void* bias;
  void* lora_a = nullptr;
  void* lora_b = nullptr;
  bool adds_to_weight = false;  // Its gradient is then wide.
};

void CheckOperandTypes(const Call& call, const ProductNames& names);
ProductOperands ReadOperands(const Device& device, const Call& call, const ProductNames& names);
ProductGrads GradsOf(const Gradients& gradients, const ProductNames& names);

struct ExpertWeights {
  ProductOperands up;    // From D to parts * N.
  ProductOperands down;  // From N to D.
  DataType dtype;
  Activation activation;
  int32_t num_experts, d_hidden, d_model;
  void* fp8 = nullptr;         // If the products are in FP8, the memory of `Fp8Weights`.
  bool fp8_gradients = false;  // The weights' gradients are products in FP8 too.

  int32_t d_up() const { return activation.Parts() * d_hidden; }
};

// [E, in, out], also where the weight is quantised.
Shape MatrixShape(const Call& call, const ProductNames& names);

// These check the weights against each other, and against the input "X".
void CheckExpertShapes(const Call& call);
void CheckExpertTypes(const Call& call);
ExpertWeights ReadExpertWeights(const Device& device, const Call& call);

}  // namespace paddle_moe
