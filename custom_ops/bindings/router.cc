// The router operator: logits, scoring, top-k and the auxiliary losses. Like the experts, it is
// registered with a bias and without.
#include "bindings/router.h"

#include "bindings/inference.h"

namespace paddle_moe {
namespace {

constexpr const char* kInputNames[] = {"x", "the router's weight", "the router's bias"};

struct Settings {
  static Settings From(const RouterSettings& list) {
    const auto whole = [&](int i) { return static_cast<int>(list.at(i)); };
    const auto flag = [&](int i) { return list.at(i) != 0; };
    return {whole(0),   static_cast<Scoring>(whole(1)),
            flag(2),    list.at(3),
            whole(4),   whole(5),
            list.at(6), flag(7),
            list.at(8), list.at(9),
            flag(10),   whole(11)};
  }

  int top_k;
  Scoring scoring;
  bool renormalize;
  float scale;
  int num_groups;
  int top_groups;
  float balance_weight;
  bool balance_by_sequence;
  float z_weight;
  float jitter;
  bool portable;
  int wanted_grads;
};

// From x and the parameters, or from their gradients.
RouterInputs Named(Tensors list) {
  list.resize(std::size(kInputNames));
  return {list[0], list[1], list[2]};
}

RouterPass PassOn(const Device& device, Tensors list, const Optional<Tensor>& seed,
                  const Settings& settings) {
  for (size_t i = 0; i < list.size(); ++i) list[i] = device.Input(kInputNames[i], list[i]);
  const RouterInputs inputs = Named(list);
  const Shape x = inputs.x.shape();
  const int32_t num_tokens = NumElements(WithWidth(x, 1));
  const bool has_sequences = settings.balance_by_sequence && x.size() > 1;
  const Gating gating{.dtype = device.LayerType(inputs.x.dtype()),
                      .num_tokens = num_tokens,
                      .num_experts = static_cast<int32_t>(inputs.weight.dims()[1]),
                      .top_k = settings.top_k,
                      .scoring = settings.scoring,
                      .renormalize = settings.renormalize,
                      .scale = settings.scale,
                      .num_groups = settings.num_groups,
                      .top_groups = settings.top_groups,
                      .balance_weight = settings.balance_weight,
                      .z_weight = settings.z_weight,
                      .run_length = has_sequences ? int32_t(x[x.size() - 2]) : num_tokens};
  return {device, inputs, gating, device.Input("the jitter's seed", seed), settings.jitter};
}

// `Bias` is nothing, or one tensor.
template <typename... Bias>
struct Router {
  static Shapes InferShapes(const Shape& x, const Shape& weight, const Each<Bias, Shape>&... bias,
                            const Optional<Shape>& loss_scale, const Optional<Shape>& /*seed*/,
                            const Optional<Shape>& selection_bias, const Optional<Shape>& mask,
                            const Optional<Shape>& tally, const RouterSettings& attribute) {
    const Settings settings = Settings::From(attribute);
    RequireRank("the router's weight", weight, 2);
    const int64_t num_experts = weight[1];
    RequireSize("d_model", weight[0], kMaxWidth);
    RequireSize("num_experts", num_experts, kMaxExperts);
    RequireBetween("num_groups", settings.num_groups, 1, kMaxExpertGroups);
    Require(num_experts < 0 || num_experts % settings.num_groups == 0,
            "num_groups must divide num_experts");
    RequireBetween("top_k", settings.top_k, 1, num_experts < 0 ? kMaxExperts : num_experts);
    RequireTokens(x, weight[0]);
    (RequireShape("the router's bias", bias, {num_experts}), ...);
    if (loss_scale) RequireShape("the auxiliary loss scale", *loss_scale, {1});
    if (selection_bias) RequireShape("selection_bias", *selection_bias, {num_experts});
    if (mask) RequireShape("mask", *mask, {x.begin(), x.end() - 1});
    if (tally)
      RequireShape("the tally", *tally, {num_experts < 0 ? -1 : num_experts + kNumTallyFields});
    const Shape slots = WithWidth(x, settings.top_k);
    RequireSlotCount("the routing of x", slots);
    return {slots, slots, {}, {-1, -1}, {-1}};
  }

  static Dtypes InferDtypes(DataType x, DataType weight, Each<Bias, DataType>... bias,
                            const Optional<DataType>& loss_scale, const Optional<DataType>& seed,
                            const Optional<DataType>& selection_bias,
                            const Optional<DataType>& mask, const Optional<DataType>& tally) {
    RequireReals("x", x);
    RequireDtypeOfX("the router's weight", weight, x);
    (RequireDtypeOfX("the router's bias", bias, x), ...);
    Require(!loss_scale || *loss_scale == Widened(*loss_scale),
            "the auxiliary loss scale must be float32 or float64");
    RequireDtype("the jitter's seed", seed, DataType::INT64);
    RequireDtype("selection_bias", selection_bias, DataType::FLOAT32);
    RequireDtype("mask", mask, DataType::BOOL);
    RequireDtype("the tally", tally, DataType::FLOAT64);
    return {DataType::INT64, Widened(x), Widened(x), Widened(x), DataType::INT32};
  }

  static Decision Decide(const Tensor& x, const Tensor& weight, const Bias&... bias,
                         const Optional<Tensor>& scale_or_none,
                         const Optional<Tensor>& seed_or_none,
                         const Optional<Tensor>& selection_bias, const Optional<Tensor>& mask,
                         const Optional<Tensor>& tally, const RouterSettings& attribute) {
    const Optional<Tensor> loss_scale = IfGiven(scale_or_none), seed = IfGiven(seed_or_none);
    const Settings settings = Settings::From(attribute);
    const Device device("x", x, settings.portable);
    InferShapes(x.shape(), weight.shape(), bias.shape()..., ShapeOf(loss_scale), ShapeOf(seed),
                ShapeOf(selection_bias), ShapeOf(mask), ShapeOf(tally), attribute);
    InferDtypes(x.dtype(), weight.dtype(), bias.dtype()..., DtypeOf(loss_scale), DtypeOf(seed),
                DtypeOf(selection_bias), DtypeOf(mask), DtypeOf(tally));
    device.Input("the auxiliary loss scale", loss_scale);
    return PassOn(device, {x, weight, bias...}, seed, settings)
        .Forward(device.Input("selection_bias", selection_bias), device.Input("mask", mask),
                 device.Input("the tally", tally));
  }

  static Tensors Forward(const Tensor& x, const Tensor& weight, const Bias&... bias,
                         const Optional<Tensor>& loss_scale, const Optional<Tensor>& seed,
                         const Optional<Tensor>& selection_bias, const Optional<Tensor>& mask,
                         const Optional<Tensor>& tally, const RouterSettings& settings) {
    const Decision decision =
        Decide(x, weight, bias..., loss_scale, seed, selection_bias, mask, tally, settings);
    return {decision.ids, decision.scores, decision.loss, decision.logits, decision.counts};
  }

  static Tensors Backward(const Tensor& x, const Tensor& weight, const Bias&... bias,
                          const Optional<Tensor>& loss_scale, const Optional<Tensor>& seed,
                          const Tensor& ids, const Tensor& scores, const Tensor& logits,
                          const Tensor& counts, const Tensor& score_grads, const Tensor& loss_grad,
                          const RouterSettings& settings) {
    return BackpropRouter({x, weight, bias...}, loss_scale, seed, {ids, scores, logits, counts},
                          score_grads, loss_grad, settings);
  }
};

using PlainRouter = Router<>;
using BiasedRouter = Router<Tensor>;

}  // namespace

Decision Route(const Tensors& inputs, const Optional<Tensor>& loss_scale,
               const Optional<Tensor>& seed, const Optional<Tensor>& selection_bias,
               const Optional<Tensor>& mask, const Optional<Tensor>& tally,
               const RouterSettings& settings) {
  const auto decide = [&](const auto&... bias) {
    return Router<std::decay_t<decltype(bias)>...>::Decide(
        inputs[0], inputs[1], bias..., loss_scale, seed, selection_bias, mask, tally, settings);
  };
  return inputs.size() == 2 ? decide() : decide(inputs[2]);
}

Tensors BackpropRouter(const Tensors& inputs, const Optional<Tensor>& scale_or_none,
                       const Optional<Tensor>& seed_or_none, const Decision& decision,
                       const Tensor& score_grads, const Tensor& loss_grad,
                       const RouterSettings& attribute) {
  const Optional<Tensor> loss_scale = IfGiven(scale_or_none), seed = IfGiven(seed_or_none);
  const Settings settings = Settings::From(attribute);
  const Device device("x", inputs[0], settings.portable);
  const Tensor& loss_factor = loss_scale ? *loss_scale : loss_grad;
  if (Data(score_grads)) device.Input("the gradient of the scores", score_grads);
  if (Data(loss_factor)) device.Input("the gradient of the auxiliary loss", loss_factor);
  const Tensors grads = device.NewGradients(inputs, settings.wanted_grads);
  if (settings.wanted_grads == 0) return grads;
  PassOn(device, inputs, seed, settings).Backward(decision, score_grads, loss_factor, Named(grads));
  return grads;
}

}  // namespace paddle_moe

#define MOE_KEPT_INPUTS paddle::Optional("LossScale"), paddle::Optional("Seed")
#define MOE_FORWARD_INPUTS                                                      \
  MOE_KEPT_INPUTS, paddle::Optional("SelectionBias"), paddle::Optional("Mask"), \
      paddle::Optional("Tally")
#define MOE_BACKWARD_INPUTS \
  MOE_KEPT_INPUTS, "Ids", "Scores", "Logits", "Counts", paddle::Grad("Scores"), paddle::Grad("Loss")

PD_BUILD_OP(paddle_moe_router)
    .Inputs({"X", "Weight", MOE_FORWARD_INPUTS})
    .Attrs({"settings: std::vector<float>"})
    .Outputs({"Ids", "Scores", "Loss", "Logits", "Counts"})
    .MOE_SET_FUNCTIONS(PlainRouter, /*num_outputs=*/5);

PD_BUILD_GRAD_OP(paddle_moe_router)
    .Inputs({"X", "Weight", MOE_BACKWARD_INPUTS})
    .Attrs({"settings: std::vector<float>"})
    .Outputs({paddle::Grad("X"), paddle::Grad("Weight")})
    .SetKernelFn(PD_KERNEL(paddle_moe::PlainRouter::Backward));

PD_BUILD_OP(paddle_moe_biased_router)
    .Inputs({"X", "Weight", "Bias", MOE_FORWARD_INPUTS})
    .Attrs({"settings: std::vector<float>"})
    .Outputs({"Ids", "Scores", "Loss", "Logits", "Counts"})
    .MOE_SET_FUNCTIONS(BiasedRouter, /*num_outputs=*/5);

PD_BUILD_GRAD_OP(paddle_moe_biased_router)
    .Inputs({"X", "Weight", "Bias", MOE_BACKWARD_INPUTS})
    .Attrs({"settings: std::vector<float>"})
    .Outputs({paddle::Grad("X"), paddle::Grad("Weight"), paddle::Grad("Bias")})
    .SetKernelFn(PD_KERNEL(paddle_moe::BiasedRouter::Backward));
