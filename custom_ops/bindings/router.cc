// The router operator: logits, scoring, top-k and the auxiliary losses. Like the experts, it is
// registered with a bias and without.
#include "bindings/router.h"

#include "bindings/router_peers.h"

namespace paddle_moe {
namespace {

// Paddle 2.6 crashes on keeping a missing input under `recompute`, so it is given an empty one.
const Tensor* UnlessEmpty(const Tensor* tensor) {
  return tensor && tensor->numel() > 0 ? tensor : nullptr;
}

void RequireOptionalShape(const Call& call, const char* name, const char* label,
                          const Shape& expected) {
  if (call.Has(name)) RequireShape(label, call.shape(name), expected);
}

void RequireOptionalType(const Call& call, const char* name, const char* label, DataType expected) {
  if (call.Has(name)) RequireDtype(label, call.dtype(name), expected);
}

// Returns the shape of the slots.
Shape CheckShapes(const Call& call, const RouterSettings& settings) {
  const Shape x = call.shape("X"), weight = call.shape(kRouter.weight);
  RequireRank(kRouter.weight_label, weight, 2);
  const int64_t num_experts = weight[1];
  RequireSize("d_model", weight[0], kMaxWidth);
  RequireSize("num_experts", num_experts, kMaxExperts);
  RequireBetween("num_groups", settings.num_groups, 1, kMaxExpertGroups);
  Require(num_experts < 0 || num_experts % settings.num_groups == 0,
          "num_groups must divide num_experts");
  const int64_t allowed = num_experts / settings.num_groups * settings.top_groups;
  RequireBetween("top_k", settings.top_k, 1, num_experts < 0 ? kMaxExperts : allowed);
  RequireTokens(x, weight[0]);
  RequireOptionalShape(call, kRouter.bias, kRouter.bias_label, {num_experts});
  RequireOptionalShape(call, "SelectionBias", "selection_bias", {num_experts});
  RequireOptionalShape(call, "Mask", "mask", {x.begin(), x.end() - 1});
  RequireOptionalShape(call, "Tally", "the running statistics",
                       {num_experts < 0 ? -1 : num_experts + kNumTallyFields});
  const Shape slots = WithWidth(x, settings.top_k);
  RequireSlotCount("the routing of x", slots);
  return slots;
}

void CheckTypes(const Call& call) {
  CheckOperandTypes(call, kRouter);
  RequireOptionalType(call, "SelectionBias", "selection_bias", DataType::FLOAT32);
  RequireOptionalType(call, "Mask", "mask", DataType::BOOL);
  RequireOptionalType(call, "Tally", "the running statistics", DataType::FLOAT64);
}

Reals ReadLossScale(const Device& device, const Call& call) {
  const char* label = "the auxiliary loss scale";
  const Tensor* scale = UnlessEmpty(call.optional("LossScale"));
  if (!scale) return {};
  RequireShape(label, scale->shape(), {1});
  Require(scale->dtype() == Widened(scale->dtype()), label, " must be float32 or float64");
  return {device.Read(label, scale), scale->dtype() == DataType::FLOAT64};
}

const int64_t* ReadSeed(const Device& device, const Call& call) {
  const Tensor* seed = UnlessEmpty(call.optional("Seed"));
  if (seed) RequireDtype("the jitter's seed", seed->dtype(), DataType::INT64);
  return device.Read<int64_t>("the jitter's seed", seed);
}

Shapes InferShapes(const Call& call) {
  const Shape slots = CheckShapes(call, SettingsOf(call));
  return {slots, slots, {}, {-1, -1}, {-1}};
}

Dtypes InferDtypes(const Call& call) {
  CheckTypes(call);
  const DataType wide = Widened(call.dtype("X"));
  return {DataType::INT64, wide, wide, wide, DataType::INT32};
}

Tensors Forward(const Call& call) {
  const Device device = RouterDevice(call);
  const RouterPass pass = ReadRouter(device, call);
  const Gating& gating = pass.gating();
  const DataType wide = Widened(call.dtype("X"));
  const Shape slots = WithWidth(call.shape("X"), gating.top_k);
  const Tensor ids = device.Empty(slots, DataType::INT64), scores = device.Empty(slots, wide);
  const Tensor logits =
      device.EmptyIf(gating.BackwardNeedsLogits(), {gating.num_tokens, gating.num_experts}, wide);
  const Tensor counts =
      device.EmptyIf(pass.NeedsStatistics(), {gating.NumCounts()}, DataType::INT32);
  const Tensor loss = device.Empty({}, wide);
  RouterPeers(device, call, SettingsOf(call))
      .Forward(pass,
               {Data<int64_t>(ids), Data(scores), Data(logits), Data<int32_t>(counts), Data(loss)},
               counts);
  return {ids, scores, loss, logits, counts};
}

// Null where that output was not used.
void* ReadGradient(const Device& device, const char* label, const Tensor& grad) {
  return Data(grad) ? device.Read(label, grad) : nullptr;
}

Tensors Backward(const Call& call) {
  const Device device = RouterDevice(call);
  const Names wanted = DecodeWanted(call.differentiated(), SettingsOf(call).wanted_grads);
  const Gradients grads(device, call, wanted);
  if (wanted.empty()) return grads.tensors();
  const Decision decision{Data<int64_t>(call.tensor("Ids")), Data(call.tensor("Scores")),
                          Data(call.tensor("Logits")), Data<int32_t>(call.tensor("Counts"))};
  Reals loss_grad;
  if (!UnlessEmpty(call.optional("LossScale"))) {
    loss_grad = {ReadGradient(device, "the gradient of the loss", call.tensor("Loss@GRAD")),
                 call.dtype("Loss@GRAD") == DataType::FLOAT64};
  }
  const RouterPeers peers(device, call, SettingsOf(call));
  ReadRouter(device, call, peers.LossFactorInBackward())
      .Backward(decision,
                ReadGradient(device, "the gradient of the scores", call.tensor("Scores@GRAD")),
                loss_grad, {GradsOf(grads, kRouter), grads.Of("X")});
  peers.SumParameterGradients(grads);
  return grads.tensors();
}

const Names kKept{paddle::Optional("LossScale"), paddle::Optional("Seed")};

Operator WithInputs(const char* name, const Names& differentiated) {
  const Names forward_only{paddle::Optional("SelectionBias"), paddle::Optional("Mask"),
                           paddle::Optional("Tally")};
  return {name,
          Joined(Joined(differentiated, kKept), forward_only),
          {"settings: std::vector<float>"},
          {"Ids", "Scores", "Loss", "Logits", "Counts"},
          Forward,
          InferShapes,
          InferDtypes};
}

GradientOperator GradientFor(const Names& differentiated) {
  const Names results{
      "Ids", "Scores", "Logits", "Counts", paddle::Grad("Scores"), paddle::Grad("Loss")};
  return {Joined(Joined(differentiated, kKept), results), differentiated, Backward};
}

const Names kPlain{"X", kRouter.weight};
const Names kBiased = Joined(kPlain, {kRouter.bias});
const Operator kPlainRouter = WithInputs("router", kPlain);
const Operator kBiasedRouter = WithInputs("biased_router", kBiased);
const GradientOperator kGradient = GradientFor(kPlain);
const GradientOperator kBiasedGradient = GradientFor(kBiased);
const bool kRegistered =
    Register<kPlainRouter, &kGradient>() && Register<kBiasedRouter, &kBiasedGradient>();

}  // namespace

RouterSettings SettingsOf(const Call& call) {
  return RouterSettings::Decode(call.attribute<RouterSettings::Encoded>("settings"));
}

Device RouterDevice(const Call& call) {
  return {"x", call.tensor("X"), SettingsOf(call).gemm, &call.tensor(kRouter.weight)};
}

RouterPass ReadRouter(const Device& device, const Call& call, float loss_factor) {
  const RouterSettings settings = SettingsOf(call);
  const Shape slots = CheckShapes(call, settings);
  CheckTypes(call);
  const Tensor& x = call.tensor("X");
  const phi::DDim& weight = call.tensor(kRouter.weight).dims();
  const RouterInputs inputs{
      .dtype = x.dtype(),
      .d_model = static_cast<int32_t>(weight[0]),
      .x = device.Read("x", x),
      .operands = ReadOperands(device, call, kRouter),
      .selection_bias = device.Read<float>("selection_bias", call.optional("SelectionBias")),
      .mask = device.Read<bool>("mask", call.optional("Mask")),
      .tally = device.Read<double>("the running statistics", call.optional("Tally")),
      .loss_scale = ReadLossScale(device, call),
      .seed = ReadSeed(device, call),
      .jitter = settings.jitter,
      .part = settings.part};
  const int32_t num_tokens = NumElements(slots) / settings.top_k;
  const bool has_sequences = settings.balance_by_sequence && slots.size() > 1;
  const Gating gating{.dtype = device.LayerType(x.dtype()),
                      .num_tokens = num_tokens,
                      .num_experts = static_cast<int32_t>(weight[1]),
                      .top_k = settings.top_k,
                      .scoring = settings.scoring,
                      .renormalize = settings.renormalize,
                      .scale = settings.scale,
                      .num_groups = settings.num_groups,
                      .top_groups = settings.top_groups,
                      .balance_weight = settings.balance_loss * loss_factor,
                      .z_weight = settings.z_loss * loss_factor,
                      .run_length = has_sequences ? int32_t(slots.end()[-2]) : num_tokens};
  return {device, inputs, gating};
}

}  // namespace paddle_moe
