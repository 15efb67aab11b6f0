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

bool IsTiles(DataType dtype) { return dtype == DataType::INT8 || dtype == DataType::UINT8; }
bool IsTiles(const Shape& shape) { return shape.size() == 4; }

// kPlain if no format has such tiles.
constexpr WeightFormat FormatOfTiles(DataType dtype, int64_t tile_bytes) {
  for (const StoredFormat& stored : kStoredFormats) {
    if (stored.dtype == dtype && TileBytes(stored.format) == tile_bytes) return stored.format;
  }
  return WeightFormat::kPlain;
}

constexpr bool AreFormatsDistinct() {
  for (const StoredFormat& stored : kStoredFormats) {
    if (FormatOfTiles(stored.dtype, TileBytes(stored.format)) != stored.format) return false;
  }
  return true;
}
static_assert(AreFormatsDistinct(), "one format's tiles would be read as another's");

WeightFormat FormatOf(const Call& call, const ProductNames& names) {
  const Tensor& weight = call.tensor(names.weight);
  const phi::DDim& sizes = weight.dims();
  if (!IsTiles(weight.dtype()) && sizes.size() != 4) return WeightFormat::kPlain;
  const WeightFormat format = FormatOfTiles(weight.dtype(), sizes.size() == 4 ? sizes[3] : 0);
  if (format != WeightFormat::kPlain) return format;
  Require(false, names.weight_label,
          " must be floats in 3 dimensions, or what quantize makes; got ", weight.dtype(),
          " of shape ", weight.shape());
  return {};
}

void CheckTypesBesideWeight(const Call& call, const ProductNames& names) {
  const DataType x = call.dtype("X");
  RequireReals("x", x);
  if (call.Has(names.bias)) RequireDtypeOfX(names.bias_label, call.dtype(names.bias), x);
  if (call.Has(names.lora_a)) {
    RequireDtypeOfX(kLoraALabel, call.dtype(names.lora_a), x);
    RequireDtypeOfX(kLoraBLabel, call.dtype(names.lora_b), x);
  }
}

ProductOperands ReadExpertOperands(const Device& device, const Call& call,
                                   const ProductNames& names) {
  ProductOperands operands = ReadOperands(device, call, names);
  operands.format = FormatOf(call, names);
  return operands;
}

void CheckOperandShapes(const Call& call, const ProductNames& names, int64_t num_experts,
                        int64_t d_in, int64_t d_out) {
  RequireShape(names.weight_label, MatrixShape(call, names), {num_experts, d_in, d_out});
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
  RequireReals("x", call.dtype("X"));
  RequireDtypeOfX(names.weight_label, call.dtype(names.weight), call.dtype("X"));
  CheckTypesBesideWeight(call, names);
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

Shape MatrixShape(const Call& call, const ProductNames& names) {
  Shape shape = call.shape(names.weight);
  if (!IsTiles(shape)) return shape;
  return {shape[0], NumElements({shape[2], kCodeTile}), NumElements({shape[1], kCodeTile})};
}

void CheckExpertShapes(const Call& call) {
  const Shape down = MatrixShape(call, kDown);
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
  for (const ProductNames& names : {kUp, kDown}) {
    IsTiles(call.dtype(names.weight)) ? CheckTypesBesideWeight(call, names)
                                      : CheckOperandTypes(call, names);
  }
}

ExpertWeights ReadExpertWeights(const Device& device, const Call& call) {
  CheckExpertShapes(call);
  CheckExpertTypes(call);
  const Shape down = MatrixShape(call, kDown);
  return {.up = ReadExpertOperands(device, call, kUp),
          .down = ReadExpertOperands(device, call, kDown),
          .dtype = call.dtype("X"),
          .activation = ActivationOf(call),
          .num_experts = static_cast<int32_t>(down[0]),
          .d_hidden = static_cast<int32_t>(down[1]),
          .d_model = static_cast<int32_t>(down[2])};
}

}  // namespace paddle_moe
