#include "bindings/weights.h"

#include <map>

namespace paddle_moe {
namespace {

constexpr const char *kLoraALabel = "LoRA's first factor", *kLoraBLabel = "LoRA's second factor";

Activation ActivationOf(const Call& call) {
  static const std::map<std::string, Activation> kActivations{
      {"swiglu", {Nonlinearity::kSilu, true}},
      {"geglu", {Nonlinearity::kGelu, true}},
      {"geglu_tanh", {Nonlinearity::kTanhGelu, true}},
      {"clamped_swiglu", {Nonlinearity::kClampedSilu, true}},
      {"silu", {Nonlinearity::kSilu, false}},
      {"gelu", {Nonlinearity::kGelu, false}},
      {"gelu_tanh", {Nonlinearity::kTanhGelu, false}},
      {"relu", {Nonlinearity::kRelu, false}},
      {"relu2", {Nonlinearity::kSquaredRelu, false}}};
  const auto& name = call.attribute<std::string>("activation");
  const auto found = kActivations.find(name);
  Require(found != kActivations.end(), "unknown activation '", name, "'");
  return found->second;
}

void CheckOperandShapes(const Call& call, const ProductNames& names, int64_t num_experts,
                        int64_t d_in, int64_t d_out) {
  RequireShape(names.weight_label, call.shape(names.weight), {num_experts, d_in, d_out});
  if (call.Has(names.bias)) {
    RequireShape(names.bias_label, call.shape(names.bias), {num_experts, d_out});
  }
  if (call.Has(names.lora_a)) {
    RequireRank(kLoraALabel, call.shape(names.lora_a), 3);
    const int64_t rank = call.shape(names.lora_a)[2];
    RequireSize("LoRA's rank", rank, kMaxWidth);
    RequireSize("num_experts * LoRA's rank", NumElements({num_experts, rank}), INT32_MAX);
    RequireShape(kLoraALabel, call.shape(names.lora_a), {num_experts, d_in, rank});
    RequireShape(kLoraBLabel, call.shape(names.lora_b), {num_experts, rank, d_out});
  }
}

}  // namespace

void CheckOperandTypes(const Call& call, const ProductNames& names) {
  const DataType x = call.dtype("X");
  RequireReals("x", x);
  RequireDtypeOfX(names.weight_label, call.dtype(names.weight), x);
  if (call.Has(names.bias)) RequireDtypeOfX(names.bias_label, call.dtype(names.bias), x);
  if (call.Has(names.lora_a)) {
    RequireDtypeOfX(kLoraALabel, call.dtype(names.lora_a), x);
    RequireDtypeOfX(kLoraBLabel, call.dtype(names.lora_b), x);
  }
}

ProductOperands ReadOperands(const Device& device, const Call& call, const ProductNames& names) {
  ProductOperands operands{device.Read(names.weight_label, call.tensor(names.weight)),
                           device.Read(names.bias_label, call.optional(names.bias))};
  if (const Tensor* lora_a = call.optional(names.lora_a)) {
    operands.lora_a = device.Read(kLoraALabel, *lora_a);
    operands.lora_b = device.Read(kLoraBLabel, call.tensor(names.lora_b));
    operands.rank = lora_a->dims()[2];
  }
  return operands;
}

ProductGrads GradsOf(const Gradients& gradients, const ProductNames& names) {
  return {gradients.Of(names.weight), gradients.Of(names.bias), gradients.Of(names.lora_a),
          gradients.Of(names.lora_b)};
}

void CheckExpertShapes(const Call& call) {
  const Shape down = call.shape(kDown.weight);
  RequireRank(kDown.weight_label, down, 3);
  const int64_t num_experts = down[0], d_hidden = down[1], d_model = down[2];
  const int64_t d_up = ActivationOf(call).Parts() * d_hidden;
  RequireSize("num_experts", num_experts, kMaxExperts);
  RequireSize("d_hidden", d_hidden, kMaxWidth);
  RequireSize("d_model", d_model, kMaxWidth);
  RequireSize("num_experts * the widest layer", NumElements({num_experts, std::max(d_model, d_up)}),
              INT32_MAX);
  CheckOperandShapes(call, kUp, num_experts, d_model, d_up);
  CheckOperandShapes(call, kDown, num_experts, d_hidden, d_model);
  RequireTokens(call.shape("X"), d_model);
}

void CheckExpertTypes(const Call& call) {
  CheckOperandTypes(call, kUp);
  CheckOperandTypes(call, kDown);
}

ExpertWeights ReadExpertWeights(const Device& device, const Call& call) {
  CheckExpertShapes(call);
  CheckExpertTypes(call);
  const phi::DDim& down = call.tensor(kDown.weight).dims();
  return {.up = ReadOperands(device, call, kUp),
          .down = ReadOperands(device, call, kDown),
          .dtype = call.dtype("X"),
          .activation = ActivationOf(call),
          .num_experts = static_cast<int32_t>(down[0]),
          .d_hidden = static_cast<int32_t>(down[1]),
          .d_model = static_cast<int32_t>(down[2])};
}

}  // namespace paddle_moe
