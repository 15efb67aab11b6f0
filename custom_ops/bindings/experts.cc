// The experts operator: y = sum of score * expert(x) over each token's choices. There is one with
// biases and one without, because a static program allows neither optional nor listed gradients.
#include "bindings/experts.h"

#include <map>

#include "bindings/inference.h"

namespace paddle_moe {
namespace {

constexpr const char* kParameterNames[] = {"up_weight", "down_weight", "up_bias", "down_bias"};
constexpr int kFirstParameter = 2;  // After x and the scores.

Activation ParseActivation(const std::string& name) {
  static const std::map<std::string, Activation> kActivations{
      {"swiglu", {Nonlinearity::kSilu, true}},
      {"geglu", {Nonlinearity::kGelu, true}},
      {"clamped_swiglu", {Nonlinearity::kClampedSilu, true}},
      {"silu", {Nonlinearity::kSilu, false}},
      {"gelu", {Nonlinearity::kGelu, false}},
      {"relu", {Nonlinearity::kRelu, false}}};
  Require(kActivations.count(name), "unknown activation '", name, "'");
  return kActivations.at(name);
}

void CheckShapes(const Shape& x, const Shapes& parameters, Activation activation) {
  const Shape& down = parameters[1];
  RequireRank("down_weight", down, 3);
  const int64_t num_experts = down[0], d_hidden = down[1], d_model = down[2];
  const int64_t d_up = activation.Parts() * d_hidden;
  RequireSize("num_experts", num_experts, kMaxExperts);
  RequireSize("d_hidden", d_hidden, kMaxWidth);
  RequireSize("d_model", d_model, kMaxWidth);
  RequireSize("num_experts * the widest layer", NumElements({num_experts, std::max(d_model, d_up)}),
              INT32_MAX);
  RequireShape("up_weight", parameters[0], {num_experts, d_model, d_up});
  if (parameters.size() > 2) {
    RequireShape("up_bias", parameters[2], {num_experts, d_up});
    RequireShape("down_bias", parameters[3], {num_experts, d_model});
  }
  RequireTokens(x, d_model);
}

void CheckDtypes(DataType x, const Dtypes& parameters) {
  RequireReals("x", x);
  for (size_t i = 0; i < parameters.size(); ++i) {
    RequireDtypeOfX(kParameterNames[i], parameters[i], x);
  }
}

Batch ReadBatch(const Device& device, const Tensor& x, const Tensor& scores, const Tensor& ids) {
  RequireChoices(x.shape(), ids.shape(), scores.shape());
  RequireChoices(x.dtype(), ids.dtype(), scores.dtype());
  const int32_t top_k = ids.shape().back(), num_slots = ids.numel();
  return {.x = device.Read("x", x),
          .ids = {device.Read("ids", ids), ids.dtype() == DataType::INT64},
          .scores = device.Read("scores", scores),
          .top_k = top_k,
          .num_slots = num_slots,
          .num_rows = num_slots};
}

// `inputs` are x, the scores and the parameters. Given `weight_sums`, the two weights' gradients
// are added to those.
Tensors Backprop(const Tensors& inputs, const Tensor& ids, const Tensor& pre_activation,
                 const Tensor& layout, const Tensor& y_grad, const std::string& activation,
                 bool portable, int wanted_grads, const Tensors& weight_sums = {}) {
  const Tensor& x = inputs[0];
  const Device device("x", x, portable);
  const ExpertBank bank =
      ReadExperts(device, x, {inputs.begin() + kFirstParameter, inputs.end()}, activation);
  Batch batch = ReadBatch(device, x, inputs[1], ids);
  batch.num_rows = RowsInLayout(bank, batch.num_slots, layout.numel());
  const Tensors results = device.NewGradients(inputs, wanted_grads);
  ExpertGrads grads{ExpertGradsIn(results, kFirstParameter), Data(results[0]), Data(results[1])};
  if (!weight_sums.empty()) {
    grads.up_weight = Data(weight_sums[0]), grads.down_weight = Data(weight_sums[1]);
    grads.adds_to_weights = true;
  }
  ExpertPass(device, bank, batch, {Data(pre_activation), Data<int32_t>(layout)})
      .Backward(ReadOutputGradient(device, x, y_grad), grads);
  return results;
}

// `Bias` is nothing, or two tensors.
template <typename... Bias>
struct Experts {
  static Shapes InferShapes(const Shape& x, const Shape& scores, const Shape& up, const Shape& down,
                            const Each<Bias, Shape>&... biases, const Shape& ids,
                            const Optional<Shape>& /*counts*/, const std::string& activation,
                            bool /*keep_pre_activation*/, bool /*portable*/, int /*wanted_grads*/) {
    CheckShapes(x, {up, down, biases...}, ParseActivation(activation));
    RequireChoices(x, ids, scores);
    return {WithWidth(x, down[2]), {-1, -1}, {-1}};
  }

  static Dtypes InferDtypes(DataType x, DataType scores, DataType up, DataType down,
                            Each<Bias, DataType>... biases, DataType ids,
                            const Optional<DataType>& /*counts*/) {
    CheckDtypes(x, {up, down, biases...});
    RequireChoices(x, ids, scores);
    return {x, x, DataType::INT32};
  }

  // `counts`, of each expert's slots, are on the host. They save the memory for dropped ones.
  static Tensors Forward(const Tensor& x, const Tensor& scores, const Tensor& up,
                         const Tensor& down, const Bias&... biases, const Tensor& ids,
                         const Optional<Tensor>& counts, const std::string& activation,
                         bool keep_pre_activation, bool portable, int /*wanted_grads*/) {
    const Device device("x", x, portable);
    const ExpertBank bank = ReadExperts(device, x, {up, down, biases...}, activation);
    Batch batch = ReadBatch(device, x, scores, ids);
    if (counts) batch.num_rows = Total(ReadIntegers(*counts));
    const Tensor pre_activation =
        device.EmptyIf(keep_pre_activation, {batch.num_rows, bank.d_up()}, x.dtype());
    const Tensor layout =
        device.Empty({LayoutWords(bank, batch.num_slots, batch.num_rows)}, DataType::INT32);
    const ExpertPass pass(device, bank, batch, {Data(pre_activation), Data<int32_t>(layout)});
    return {pass.Forward(x.shape()), pre_activation, layout};
  }

  static Tensors Backward(const Tensor& x, const Tensor& scores, const Tensor& up,
                          const Tensor& down, const Bias&... biases, const Tensor& ids,
                          const Tensor& pre_activation, const Tensor& layout, const Tensor& y_grad,
                          const std::string& activation, bool /*keep_pre_activation*/,
                          bool portable, int wanted_grads) {
    return Backprop({x, scores, up, down, biases...}, ids, pre_activation, layout, y_grad,
                    activation, portable, wanted_grads);
  }
};

// The backward pass as an operator in its own right, which adds the two weights' gradients to
// float32 sums, in place. Those exist only once the backward pass runs, so Python calls it then.
Tensors AddGradients(const Tensors& inputs, const Tensor& ids, const Tensor& pre_activation,
                     const Tensor& layout, const Tensor& y_grad, const Optional<Tensor>& up_sum,
                     const Optional<Tensor>& down_sum, const std::string& activation, bool portable,
                     int wanted_grads) {
  const auto sum = [&](const Optional<Tensor>& given, const Tensor& weight) {
    if (!given) return Tensor();
    RequireShape("main_grad", given->shape(), weight.shape());
    Require(given->dtype() == Widened(weight.dtype()) && given->place() == weight.place(),
            "main_grad must be ", Widened(weight.dtype()), " and on its parameter's device");
    return *given;
  };
  const Tensor &x = inputs[0], &up = inputs[kFirstParameter], &down = inputs[kFirstParameter + 1];
  Tensors grads = Backprop(inputs, ids, pre_activation, layout, y_grad, activation, portable,
                           wanted_grads, {sum(up_sum, up), sum(down_sum, down)});
  grads.resize(kFirstParameter + std::size(kParameterNames), Allocate({0}, x.dtype(), x.place()));
  return grads;
}

using PlainExperts = Experts<>;
using BiasedExperts = Experts<Tensor, Tensor>;

}  // namespace

ExpertBank ReadExperts(const Device& device, const Tensor& x, const Tensors& parameters,
                       const std::string& activation_name) {
  const Activation activation = ParseActivation(activation_name);
  const Shapes shapes = ShapesOf(parameters);
  CheckShapes(x.shape(), shapes, activation);
  CheckDtypes(x.dtype(), DtypesOf(parameters));
  const auto read = [&](size_t i) {
    return i < parameters.size() ? device.Read(kParameterNames[i], parameters[i]) : nullptr;
  };
  const int32_t num_experts = shapes[1][0], d_hidden = shapes[1][1], d_model = shapes[1][2];
  return {
      {read(0), read(1), read(2), read(3)}, x.dtype(), activation, num_experts, d_hidden, d_model};
}

const void* ReadOutputGradient(const Device& device, const Tensor& x, const Tensor& y_grad) {
  RequireShape("the gradient of y", y_grad.shape(), x.shape());
  RequireDtypeOfX("the gradient of y", y_grad.dtype(), x.dtype());
  return device.Read("the gradient of y", y_grad);
}

ExpertParameters ExpertGradsIn(const Tensors& grads, size_t first) {
  const auto at = [&](size_t i) { return DataAt(grads, first + i); };
  return {at(0), at(1), at(2), at(3)};
}

}  // namespace paddle_moe

#define MOE_ATTRIBUTES \
  {"activation: std::string", "keep_pre_activation: bool", "portable: bool", "wanted_grads: int"}

PD_BUILD_OP(paddle_moe_experts)
    .Inputs({"X", "Scores", "Up", "Down", "Ids", paddle::Optional("Counts")})
    .Attrs(MOE_ATTRIBUTES)
    .Outputs({"Y", "PreActivation", "Layout"})
    .MOE_SET_FUNCTIONS(PlainExperts, /*num_outputs=*/3);

PD_BUILD_GRAD_OP(paddle_moe_experts)
    .Inputs({"X", "Scores", "Up", "Down", "Ids", "PreActivation", "Layout", paddle::Grad("Y")})
    .Attrs(MOE_ATTRIBUTES)
    .Outputs({paddle::Grad("X"), paddle::Grad("Scores"), paddle::Grad("Up"), paddle::Grad("Down")})
    .SetKernelFn(PD_KERNEL(paddle_moe::PlainExperts::Backward));

PD_BUILD_OP(paddle_moe_biased_experts)
    .Inputs({"X", "Scores", "Up", "Down", "UpBias", "DownBias", "Ids", paddle::Optional("Counts")})
    .Attrs(MOE_ATTRIBUTES)
    .Outputs({"Y", "PreActivation", "Layout"})
    .MOE_SET_FUNCTIONS(BiasedExperts, /*num_outputs=*/3);

PD_BUILD_GRAD_OP(paddle_moe_biased_experts)
    .Inputs({"X", "Scores", "Up", "Down", "UpBias", "DownBias", "Ids", "PreActivation", "Layout",
             paddle::Grad("Y")})
    .Attrs(MOE_ATTRIBUTES)
    .Outputs({paddle::Grad("X"), paddle::Grad("Scores"), paddle::Grad("Up"), paddle::Grad("Down"),
              paddle::Grad("UpBias"), paddle::Grad("DownBias")})
    .SetKernelFn(PD_KERNEL(paddle_moe::BiasedExperts::Backward));

PD_BUILD_OP(paddle_moe_backprop_experts)
    .Inputs({paddle::Vec("Inputs"), "Ids", "PreActivation", "Layout", "YGrad",
             paddle::Optional("UpSum"), paddle::Optional("DownSum")})
    .Attrs({"activation: std::string", "portable: bool", "wanted_grads: int"})
    .Outputs({"XGrad", "ScoreGrads", "UpGrad", "DownGrad", "UpBiasGrad", "DownBiasGrad"})
    .SetKernelFn(PD_KERNEL(paddle_moe::AddGradients));
