// The router operator: logits, scoring, top-k and the auxiliary losses. Like the experts, it is
// registered with a bias and without.
#include "bindings/router.h"

#include "bindings/inference.h"

namespace paddle_moe {
namespace {

constexpr const char* kParameterNames[] = {"the router's weight", "the router's bias"};

struct Settings {
  static Settings From(const RouterSettings& list) {
    const auto whole = [&](int i) { return static_cast<int>(list.at(i)); };
    const auto flag = [&](int i) { return list.at(i) != 0; };
    return {whole(0),   static_cast<Scoring>(whole(1)),
            flag(2),    list.at(3),
            whole(4),   whole(5),
            list.at(6), flag(7),
            list.at(8), list.at(9),
            flag(10)};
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
};

// The operator's own list goes on with this.
int WantedGrads(const RouterSettings& list) { return static_cast<int>(list.at(11)); }

// Returns the shape of the slots.
Shape CheckShapes(const Shape& x, const Shapes& parameters, const Optional<Shape>& loss_scale,
                  const Optional<Shape>& selection_bias, const Optional<Shape>& mask,
                  const Optional<Shape>& tally, const Settings& settings) {
  const Shape& weight = parameters[0];
  RequireRank(kParameterNames[0], weight, 2);
  const int64_t num_experts = weight[1];
  RequireSize("d_model", weight[0], kMaxWidth);
  RequireSize("num_experts", num_experts, kMaxExperts);
  RequireBetween("num_groups", settings.num_groups, 1, kMaxExpertGroups);
  Require(num_experts < 0 || num_experts % settings.num_groups == 0,
          "num_groups must divide num_experts");
  RequireBetween("top_k", settings.top_k, 1, num_experts < 0 ? kMaxExperts : num_experts);
  RequireTokens(x, weight[0]);
  if (parameters.size() > 1) RequireShape(kParameterNames[1], parameters[1], {num_experts});
  if (loss_scale) RequireShape("the auxiliary loss scale", *loss_scale, {1});
  if (selection_bias) RequireShape("selection_bias", *selection_bias, {num_experts});
  if (mask) RequireShape("mask", *mask, {x.begin(), x.end() - 1});
  if (tally) {
    RequireShape("the tally", *tally, {num_experts < 0 ? -1 : num_experts + kNumTallyFields});
  }
  const Shape slots = WithWidth(x, settings.top_k);
  RequireSlotCount("the routing of x", slots);
  return slots;
}

void CheckDtypes(DataType x, const Dtypes& parameters, const Optional<DataType>& loss_scale,
                 const Optional<DataType>& seed, const Optional<DataType>& selection_bias,
                 const Optional<DataType>& mask, const Optional<DataType>& tally) {
  RequireReals("x", x);
  for (size_t i = 0; i < parameters.size(); ++i) {
    RequireDtypeOfX(kParameterNames[i], parameters[i], x);
  }
  Require(!loss_scale || *loss_scale == Widened(*loss_scale),
          "the auxiliary loss scale must be float32 or float64");
  RequireDtype("the jitter's seed", seed, DataType::INT64);
  RequireDtype("selection_bias", selection_bias, DataType::FLOAT32);
  RequireDtype("mask", mask, DataType::BOOL);
  RequireDtype("the tally", tally, DataType::FLOAT64);
}

// `Bias` is nothing, or one tensor.
template <typename... Bias>
struct Router {
  static Shapes InferShapes(const Shape& x, const Shape& weight, const Each<Bias, Shape>&... bias,
                            const Optional<Shape>& loss_scale, const Optional<Shape>& /*seed*/,
                            const Optional<Shape>& selection_bias, const Optional<Shape>& mask,
                            const Optional<Shape>& tally, const RouterSettings& settings) {
    const Shape slots = CheckShapes(x, {weight, bias...}, loss_scale, selection_bias, mask, tally,
                                    Settings::From(settings));
    return {slots, slots, {}, {-1, -1}, {-1}};
  }

  static Dtypes InferDtypes(DataType x, DataType weight, Each<Bias, DataType>... bias,
                            const Optional<DataType>& loss_scale, const Optional<DataType>& seed,
                            const Optional<DataType>& selection_bias,
                            const Optional<DataType>& mask, const Optional<DataType>& tally) {
    CheckDtypes(x, {weight, bias...}, loss_scale, seed, selection_bias, mask, tally);
    return {DataType::INT64, Widened(x), Widened(x), Widened(x), DataType::INT32};
  }

  static Tensors Forward(const Tensor& x, const Tensor& weight, const Bias&... bias,
                         const Optional<Tensor>& loss_scale, const Optional<Tensor>& seed,
                         const Optional<Tensor>& selection_bias, const Optional<Tensor>& mask,
                         const Optional<Tensor>& tally, const RouterSettings& settings) {
    const Device device("x", x, IsPortable(settings));
    const RouterPass pass =
        ReadRouter(device, x, {weight, bias...},
                   {IfGiven(loss_scale), IfGiven(seed), selection_bias, mask, tally}, settings);
    const Gating& gating = pass.gating();
    const DataType wide = Widened(x.dtype());
    const Shape slots = WithWidth(x.shape(), gating.top_k);
    const Tensor ids = device.Empty(slots, DataType::INT64), scores = device.Empty(slots, wide);
    const Tensor logits =
        device.EmptyIf(gating.BackwardNeedsLogits(), {gating.num_tokens, gating.num_experts}, wide);
    const Tensor counts =
        device.EmptyIf(pass.NeedsStatistics(), {gating.NumCounts()}, DataType::INT32);
    const Tensor loss = device.Empty({}, wide);
    pass.Forward(
        {Data<int64_t>(ids), Data(scores), Data(logits), Data<int32_t>(counts), Data(loss)});
    return {ids, scores, loss, logits, counts};
  }

  static Tensors Backward(const Tensor& x, const Tensor& weight, const Bias&... bias,
                          const Optional<Tensor>& loss_scale, const Optional<Tensor>& seed,
                          const Tensor& ids, const Tensor& scores, const Tensor& logits,
                          const Tensor& counts, const Tensor& score_grads, const Tensor& loss_grad,
                          const RouterSettings& settings) {
    const Device device("x", x, IsPortable(settings));
    if (Data(score_grads)) device.Input("the gradient of the scores", score_grads);
    if (Data(loss_grad) && !IfGiven(loss_scale)) {
      device.Input("the gradient of the auxiliary loss", loss_grad);
    }
    const Tensors grads = device.NewGradients({x, weight, bias...}, WantedGrads(settings));
    if (WantedGrads(settings) == 0) return grads;
    ReadRouter(device, x, {weight, bias...}, {IfGiven(loss_scale), IfGiven(seed)}, settings)
        .Backward({Data<int64_t>(ids), Data(scores), Data(logits), Data<int32_t>(counts)},
                  Data(score_grads), AsReals(loss_grad),
                  {Data(grads[0]), Data(grads[1]), DataAt(grads, 2)});
    return grads;
  }
};

using PlainRouter = Router<>;
using BiasedRouter = Router<Tensor>;

}  // namespace

bool IsPortable(const RouterSettings& settings) { return Settings::From(settings).portable; }

RouterPass ReadRouter(const Device& device, const Tensor& x, const Tensors& parameters,
                      const OptionalRouterInputs& optional, const RouterSettings& list) {
  const auto& [loss_scale, seed, selection_bias, mask, tally] = optional;
  const Settings settings = Settings::From(list);
  const Shape shape = x.shape();
  const Shapes shapes = ShapesOf(parameters);
  const Shape slots = CheckShapes(shape, shapes, ShapeOf(loss_scale), ShapeOf(selection_bias),
                                  ShapeOf(mask), ShapeOf(tally), settings);
  CheckDtypes(x.dtype(), DtypesOf(parameters), DtypeOf(loss_scale), DtypeOf(seed),
              DtypeOf(selection_bias), DtypeOf(mask), DtypeOf(tally));
  const RouterInputs inputs{
      .dtype = x.dtype(),
      .d_model = static_cast<int32_t>(shape.back()),
      .x = device.Read("x", x),
      .weight = device.Read(kParameterNames[0], parameters[0]),
      .bias = parameters.size() > 1 ? device.Read(kParameterNames[1], parameters[1]) : nullptr,
      .selection_bias = device.Read<float>("selection_bias", selection_bias),
      .mask = device.Read<bool>("mask", mask),
      .tally = device.Read<double>("the tally", tally),
      .loss_scale = {device.Read("the auxiliary loss scale", loss_scale),
                     loss_scale && loss_scale->dtype() == DataType::FLOAT64},
      .seed = device.Read<int64_t>("the jitter's seed", seed),
      .jitter = settings.jitter};
  const int32_t num_tokens = NumElements(slots) / settings.top_k;
  const bool has_sequences = settings.balance_by_sequence && shape.size() > 1;
  const Gating gating{.dtype = device.LayerType(x.dtype()),
                      .num_tokens = num_tokens,
                      .num_experts = static_cast<int32_t>(shapes[0][1]),
                      .top_k = settings.top_k,
                      .scoring = settings.scoring,
                      .renormalize = settings.renormalize,
                      .scale = settings.scale,
                      .num_groups = settings.num_groups,
                      .top_groups = settings.top_groups,
                      .balance_weight = settings.balance_weight,
                      .z_weight = settings.z_weight,
                      .run_length = has_sequences ? int32_t(shape.end()[-2]) : num_tokens};
  return {device, inputs, gating};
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
