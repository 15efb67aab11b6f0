// The router operator: logits, softmax, top-k and the balance loss.
#include "bindings/device.h"
#include "bindings/inference.h"
#include "kernels/gating.h"
#include "kernels/gemm.h"
#include "kernels/routing.h"

namespace paddle_moe {
namespace {

enum Input { kX, kWeight };

Gating GatingOf(const Device& device, const Tensor& x, const Tensor& weight, int top_k,
                bool renormalize, float balance_weight) {
  return {.dtype = device.LayerType(x.dtype()),
          .num_tokens = static_cast<int32_t>(x.numel() / weight.dims()[0]),
          .num_experts = static_cast<int32_t>(weight.dims()[1]),
          .top_k = top_k,
          .renormalize = renormalize,
          .balance_weight = balance_weight};
}

Groups OneGroup(const Gating& gating) { return {nullptr, 1, gating.num_tokens}; }

struct Router {
  static Shapes InferShapes(const Shape& x, const Shape& weight, const Optional<Shape>& loss_scale,
                            int top_k, bool /*renormalize*/, float /*balance_weight*/,
                            bool /*portable*/, int /*wanted_grads*/) {
    RequireRank("the router's weight", weight, 2);
    RequireBetween("d_model", weight[0], 1, kMaxWidth);
    RequireBetween("num_experts", weight[1], 1, kMaxExperts);
    RequireBetween("top_k", top_k, 1, weight[1]);
    RequireTokens(x, weight[0]);
    if (loss_scale) RequireShape("the auxiliary loss scale", *loss_scale, {1});
    const Shape slots = WithWidth(x, top_k);
    RequireSlotCount("the routing of x", slots);
    return {slots, slots, {}, {-1, -1}, {-1}};
  }

  static Dtypes InferDtypes(DataType x, DataType weight, const Optional<DataType>& loss_scale) {
    RequireReals("x", x);
    RequireDtypeOfX("the router's weight", weight, x);
    Require(!loss_scale || *loss_scale == Widened(*loss_scale),
            "the auxiliary loss scale must be float32 or float64");
    return {DataType::INT64, Widened(x), Widened(x), Widened(x), DataType::INT32};
  }

  static Tensors Forward(const Tensor& x_in, const Tensor& weight_in,
                         const Optional<Tensor>& loss_scale, int top_k, bool renormalize,
                         float balance_weight, bool portable, int wanted_grads) {
    const Device device("x", x_in, portable);
    const Shape slots = InferShapes(x_in.shape(), weight_in.shape(), ShapeOf(loss_scale), top_k,
                                    renormalize, balance_weight, portable, wanted_grads)[0];
    const DataType wide = InferDtypes(x_in.dtype(), weight_in.dtype(), DtypeOf(loss_scale))[1];
    const Tensor x = device.Input("x", x_in),
                 weight = device.Input("the router's weight", weight_in);
    device.Input("the auxiliary loss scale", loss_scale);
    const Gating gating = GatingOf(device, x, weight, top_k, renormalize, balance_weight);
    const int32_t d_model = weight.dims()[0];

    Tensor logits = device.Empty({gating.num_tokens, gating.num_experts}, wide);
    device.Launch(Project{.dtype = gating.dtype,
                          .groups = OneGroup(gating),
                          .input = {Data(x), d_model},
                          .weights = {Data(weight), gating.num_experts},
                          .output = Data(logits),
                          .wide_output = true});

    const Tensor ids = device.Empty(slots, DataType::INT64), scores = device.Empty(slots, wide);
    const Tensor loss = device.Empty({}, wide);
    device.Launch(
        ChooseExperts{gating, Data(logits), Data<int64_t>(ids), Data(scores), Data(loss)});
    const Tensor probabilities = gating.NeedsProbabilities() ? logits : device.Empty({0, 0}, wide);

    const Tensor counts =
        device.EmptyIf(gating.HasBalanceLoss(), {gating.num_experts}, DataType::INT32);
    if (gating.HasBalanceLoss()) {
      device.Launch(CountSlots{AsSlots(ids, gating.num_experts), AsIntegers(counts)});
      device.Launch(BalanceLoss{gating, Data(probabilities), Data<int32_t>(counts), Data(loss)});
    }
    return {ids, scores, loss, probabilities, counts};
  }

  // Given a loss scale, the balance loss is back-propagated as though that were its gradient.
  static Tensors Backward(const Tensor& x_in, const Tensor& weight_in,
                          const Optional<Tensor>& loss_scale, const Tensor& ids,
                          const Tensor& scores, const Tensor& probabilities, const Tensor& counts,
                          const Tensor& score_grads, const Tensor& loss_grad, int top_k,
                          bool renormalize, float balance_weight, bool portable, int wanted_grads) {
    const Device device("x", x_in, portable);
    const Tensor x = device.Input("x", x_in),
                 weight = device.Input("the router's weight", weight_in);
    const Tensor& loss_factor = loss_scale ? *loss_scale : loss_grad;
    if (Data(score_grads)) device.Input("the gradient of the scores", score_grads);
    if (Data(loss_factor)) device.Input("the gradient of the auxiliary loss", loss_factor);
    const Gating gating = GatingOf(device, x, weight, top_k, renormalize, balance_weight);
    const int32_t d_model = weight.dims()[0];

    const Tensor logit_grads = device.Empty({gating.num_tokens, gating.num_experts}, x.dtype());
    device.Launch(LogitGradient{.gating = gating,
                                .probabilities = Data(probabilities),
                                .counts = Data<int32_t>(counts),
                                .ids = Data<int64_t>(ids),
                                .scores = Data(scores),
                                .score_grads = Data(score_grads),
                                .loss_grad = AsReals(loss_factor),
                                .logit_grads = Data(logit_grads)});
    const Rows logit_grad_rows{Data(logit_grads), gating.num_experts};

    const Tensor weight_grad =
        device.EmptyIf(IsWanted(wanted_grads, kWeight), weight.shape(), x.dtype());
    if (Data(weight_grad)) {
      device.Launch(WeightGradient{.dtype = gating.dtype,
                                   .groups = OneGroup(gating),
                                   .tokens = {Data(x), d_model},
                                   .rows = logit_grad_rows,
                                   .output = Data(weight_grad)});
    }
    const Tensor x_grad = device.EmptyIf(IsWanted(wanted_grads, kX), x.shape(), x.dtype());
    if (Data(x_grad)) {
      device.Launch(Project{.dtype = gating.dtype,
                            .groups = OneGroup(gating),
                            .input = logit_grad_rows,
                            .weights = {Data(weight), d_model, /*transposed=*/true},
                            .output = Data(x_grad)});
    }
    return {x_grad, weight_grad};
  }
};

std::vector<std::string> RouterAttributes() {
  return {"top_k: int", "renormalize: bool", "balance_weight: float", "portable: bool",
          "wanted_grads: int"};
}

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_router)
    .Inputs({"X", "Weight", paddle::Optional("LossScale")})
    .Attrs(paddle_moe::RouterAttributes())
    .Outputs({"Ids", "Scores", "Loss", "Probabilities", "Counts"})
    .MOE_SET_FUNCTIONS(Router, /*num_outputs=*/5);

PD_BUILD_GRAD_OP(paddle_moe_router)
    .Inputs({"X", "Weight", paddle::Optional("LossScale"), "Ids", "Scores", "Probabilities",
             "Counts", paddle::Grad("Scores"), paddle::Grad("Loss")})
    .Attrs(paddle_moe::RouterAttributes())
    .Outputs({paddle::Grad("X"), paddle::Grad("Weight")})
    .SetKernelFn(PD_KERNEL(paddle_moe::Router::Backward));
