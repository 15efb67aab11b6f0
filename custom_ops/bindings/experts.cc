// The experts operator of static programs: y = the sum of score * expert(x) over each token's
// choices. There is one without biases, one with, and one with LoRA too, because a static program
// allows neither optional nor listed gradients.
#include "bindings/experts.h"

namespace paddle_moe {
namespace {

Shapes InferShapes(const Call& call) {
  CheckExpertShapes(call);
  RequireChoices(call.shape("X"), call.shape("Ids"), call.shape("Scores"));
  return {WithWidth(call.shape("X"), MatrixShape(call, kDown)[2]), {-1, -1}, {-1}};
}

Dtypes InferDtypes(const Call& call) {
  CheckExpertTypes(call);
  const DataType x = call.dtype("X");
  RequireChoices(x, call.dtype("Ids"), call.dtype("Scores"));
  return {x, x, DataType::INT32};
}

Tensors Forward(const Call& call) {
  const Device device = ExpertDevice(call);
  const ExpertWeights weights = ReadExpertWeights(device, call);
  const Batch batch = ReadBatch(device, call);
  const Tensor pre_activation = device.EmptyIf(call.attribute<bool>("keep_pre_activation"),
                                               {batch.num_rows, weights.d_up()}, weights.dtype);
  const Tensor layout =
      device.Empty({LayoutWords(weights, batch.num_slots, batch.num_rows)}, DataType::INT32);
  const ExpertPass pass(device, weights, batch, {Data(pre_activation), Data<int32_t>(layout)});
  return {pass.Forward(call.shape("X")), pre_activation, layout};
}

Tensors Backward(const Call& call) {
  const Device device = ExpertDevice(call);
  const ExpertWeights weights = ReadExpertWeights(device, call);
  const Tensor& layout = call.tensor("Layout");
  Batch batch = ReadBatch(device, call);
  batch.num_rows = RowsInLayout(weights, batch.num_slots, layout.numel());
  const Gradients grads(device, call,
                        DecodeWanted(call.differentiated(), call.attribute<int>("wanted_grads")));
  ExpertPass(device, weights, batch, {Data(call.tensor("PreActivation")), Data<int32_t>(layout)})
      .Backward(ReadOutputGradient(device, call),
                {GradsOf(grads, kUp), GradsOf(grads, kDown), grads.Of("X"), grads.Of("Scores")});
  return grads.tensors();
}

Operator WithInputs(const char* name, const Names& differentiated) {
  return {name,
          Joined(differentiated, {"Ids", paddle::Optional("Counts")}),
          {"activation: std::string", "keep_pre_activation: bool", "portable: bool",
           "wanted_grads: int"},
          {"Y", "PreActivation", "Layout"},
          Forward,
          InferShapes,
          InferDtypes};
}

GradientOperator GradientFor(const Names& differentiated) {
  return {Joined(differentiated, {"Ids", "PreActivation", "Layout", paddle::Grad("Y")}),
          differentiated, Backward};
}

const Names kPlain{"X", "Scores", kUp.weight, kDown.weight};
const Names kBiased = Joined(kPlain, {kUp.bias, kDown.bias});
const Names kAdapted = Joined(kBiased, {kUp.lora_a, kUp.lora_b, kDown.lora_a, kDown.lora_b});
const Operator kExperts = WithInputs("experts", kPlain);
const Operator kBiasedExperts = WithInputs("biased_experts", kBiased);
const Operator kAdaptedExperts = WithInputs("lora_experts", kAdapted);
const GradientOperator kGradient = GradientFor(kPlain);
const GradientOperator kBiasedGradient = GradientFor(kBiased);
const GradientOperator kAdaptedGradient = GradientFor(kAdapted);
const bool kRegistered = Register<kExperts, &kGradient>() &&
                         Register<kBiasedExperts, &kBiasedGradient>() &&
                         Register<kAdaptedExperts, &kAdaptedGradient>();

}  // namespace

Device ExpertDevice(const Call& call) {
  const bool portable = call.attribute<bool>("portable");
  // On a rank with no tokens of its own, x may be anywhere.
  return {"x", call.tensor(call.Has("Rows") ? "Rows" : "X"),
          portable ? GemmBackend::kPortable : GemmBackend::kAuto, &call.tensor(kUp.weight)};
}

Batch ReadBatch(const Device& device, const Call& call) {
  const Tensor &x = call.tensor("X"), &ids = call.tensor("Ids"), &scores = call.tensor("Scores");
  RequireChoices(x.shape(), ids.shape(), scores.shape());
  RequireChoices(x.dtype(), ids.dtype(), scores.dtype());
  const int32_t top_k = ids.shape().back(), num_slots = ids.numel();
  const Tensor* counts = call.optional("Counts");  // On the host.
  return {.x = device.Read("x", x),
          .ids = {device.Read("ids", ids), ids.dtype() == DataType::INT64},
          .scores = device.Read("scores", scores),
          .top_k = top_k,
          .num_slots = num_slots,
          .num_rows = counts ? static_cast<int32_t>(Total(ReadIntegers(*counts))) : num_slots};
}

const void* ReadOutputGradient(const Device& device, const Call& call) {
  const Tensor& y_grad = call.tensor("Y@GRAD");
  RequireShape("the gradient of y", y_grad.shape(), call.shape("X"));
  RequireDtypeOfX("the gradient of y", y_grad.dtype(), call.dtype("X"));
  return device.Read("the gradient of y", y_grad);
}

}  // namespace paddle_moe
