// The experts operator: y = sum of score * expert(x) over each token's choices. There is one with
// biases and one without, because a static program allows neither optional nor listed gradients.
#include "bindings/experts.h"

#include <map>

#include "bindings/inference.h"

namespace paddle_moe {
namespace {

constexpr const char* kInputNames[] = {"x",           "scores",  "up_weight",
                                       "down_weight", "up_bias", "down_bias"};
constexpr int kFirstParameter = 2;

Activation ParseActivation(const std::string& name) {
  static const std::map<std::string, Activation> kActivations{
      {"swiglu", {Curve::kSilu, true}},
      {"geglu", {Curve::kGelu, true}},
      {"clamped_swiglu", {Curve::kClampedSilu, true}},
      {"silu", {Curve::kSilu, false}},
      {"gelu", {Curve::kGelu, false}},
      {"relu", {Curve::kRelu, false}}};
  Require(kActivations.count(name), "unknown activation '", name, "'");
  return kActivations.at(name);
}

// From x, the scores and the parameters, or from their gradients.
ExpertInputs Named(Tensors list) {
  list.resize(std::size(kInputNames));
  return {list[0], list[1], list[2], list[3], list[4], list[5]};
}

Tensors InputsOn(const Device& device, Tensors list) {
  for (size_t i = 0; i < list.size(); ++i) list[i] = device.Input(kInputNames[i], list[i]);
  return list;
}

// `Bias` is nothing, or two tensors.
template <typename... Bias>
struct Experts {
  static Shapes InferShapes(const Shape& x, const Shape& scores, const Shape& up, const Shape& down,
                            const Each<Bias, Shape>&... biases, const Shape& ids,
                            const Optional<Shape>& /*counts*/, const std::string& activation,
                            bool /*keep_pre_activation*/, bool /*portable*/, int /*wanted_grads*/) {
    RequireRank("down_weight", down, 3);
    const int64_t num_experts = down[0], d_hidden = down[1], d_model = down[2];
    const int64_t d_up = ParseActivation(activation).Parts() * d_hidden;
    RequireSize("num_experts", num_experts, kMaxExperts);
    RequireSize("d_hidden", d_hidden, kMaxWidth);
    RequireSize("d_model", d_model, kMaxWidth);
    RequireSize("num_experts * the widest layer",
                NumElements({num_experts, std::max(d_model, d_up)}), INT32_MAX);
    RequireShape("up_weight", up, {num_experts, d_model, d_up});
    if (const Shapes bias{biases...}; !bias.empty()) {
      RequireShape("up_bias", bias[0], {num_experts, d_up});
      RequireShape("down_bias", bias[1], {num_experts, d_model});
    }
    RequireTokens(x, d_model);
    RequireChoices(x, ids, scores);
    return {WithWidth(x, d_model), {-1, -1}, {-1}};
  }

  static Dtypes InferDtypes(DataType x, DataType scores, DataType up, DataType down,
                            Each<Bias, DataType>... biases, DataType ids,
                            const Optional<DataType>& /*counts*/) {
    RequireChoices(x, ids, scores);
    int input = kFirstParameter;
    for (DataType dtype : {up, down, biases...}) RequireDtypeOfX(kInputNames[input++], dtype, x);
    return {x, x, DataType::INT32};
  }

  // `counts`, of each expert's slots, are on the host. They save the memory for dropped ones.
  static Tensors Forward(const Tensor& x, const Tensor& scores, const Tensor& up,
                         const Tensor& down, const Bias&... biases, const Tensor& ids,
                         const Optional<Tensor>& counts, const std::string& activation,
                         bool keep_pre_activation, bool portable, int wanted_grads) {
    const Device device("x", x, portable);
    InferShapes(x.shape(), scores.shape(), up.shape(), down.shape(), biases.shape()..., ids.shape(),
                ShapeOf(counts), activation, keep_pre_activation, portable, wanted_grads);
    InferDtypes(x.dtype(), scores.dtype(), up.dtype(), down.dtype(), biases.dtype()..., ids.dtype(),
                DtypeOf(counts));
    const ExpertPass pass(device, Named(InputsOn(device, {x, scores, up, down, biases...})),
                          device.Input("ids", ids), ParseActivation(activation),
                          counts ? Total(ReadIntegers(*counts)) : ids.numel());
    const Tensor pre_activation = pass.NewPreActivation(keep_pre_activation);
    const Tensor y = pass.Forward(pre_activation);
    return {y, pre_activation, pass.layout()};
  }

  static Tensors Backward(const Tensor& x, const Tensor& scores, const Tensor& up,
                          const Tensor& down, const Bias&... biases, const Tensor& ids,
                          const Tensor& pre_activation, const Tensor& layout, const Tensor& y_grad,
                          const std::string& activation, bool /*keep_pre_activation*/,
                          bool portable, int wanted_grads) {
    return BackpropExperts({x, scores, up, down, biases...}, {ids, pre_activation, layout}, y_grad,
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
  const ExpertInputs in = Named(inputs);
  const Tensors sums{sum(up_sum, in.up_weight), sum(down_sum, in.down_weight)};
  Tensors grads = BackpropExperts(inputs, {ids, pre_activation, layout}, y_grad, activation,
                                  portable, wanted_grads, sums);
  grads.resize(std::size(kInputNames), Allocate({0}, in.x.dtype(), in.x.place()));
  return grads;
}

using PlainExperts = Experts<>;
using BiasedExperts = Experts<Tensor, Tensor>;

}  // namespace

Tensors RunExperts(const Tensors& inputs, const Tensor& ids, const std::string& activation,
                   bool keep_pre_activation, bool portable) {
  const auto run = [&](const auto&... biases) {
    return Experts<std::decay_t<decltype(biases)>...>::Forward(
        inputs[0], inputs[1], inputs[2], inputs[3], biases..., ids, paddle::none, activation,
        keep_pre_activation, portable, /*wanted_grads=*/0);
  };
  return inputs.size() == 4 ? run() : run(inputs[4], inputs[5]);
}

Tensors BackpropExperts(const Tensors& given, const Kept& kept, const Tensor& y_grad,
                        const std::string& activation, bool portable, int wanted_grads,
                        const Tensors& weight_sums, const ThroughScores& through_scores) {
  const Tensor& x = given[0];
  const Device device("x", x, portable);
  RequireShape("the gradient of y", y_grad.shape(), x.shape());
  RequireDtypeOfX("the gradient of y", y_grad.dtype(), x.dtype());
  const Tensors inputs = InputsOn(device, given);
  const Tensors results = device.NewGradients(inputs, wanted_grads);
  ExpertGrads grads{Named(results), !weight_sums.empty()};
  if (grads.adds_to_weights) grads.up_weight = weight_sums[0], grads.down_weight = weight_sums[1];
  ExpertPass(device, Named(inputs), kept.ids, ParseActivation(activation), kept.layout)
      .Backward(device.Input("the gradient of y", y_grad), kept.pre_activation, grads,
                through_scores);
  return results;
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
