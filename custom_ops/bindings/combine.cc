// Brings a row back for each token that was dispatched, and adds up each token's.
#include "bindings/dispatch.h"

namespace paddle_moe {
namespace {

struct CombineRows {
  static Shapes InferShapes(const Call& call) {
    RequireRank("the experts' output", call.shape("Rows"), 2);
    return {WithWidth(call.shape("Ids"), call.shape("Rows")[1])};
  }

  static Dtypes InferDtypes(const Call& call) { return {call.dtype("Rows")}; }

  static Tensors Run(const Call& call) {
    const Connection connection(call, "the experts' output", call.tensor("Rows"));
    const AllToAll all_to_all = ResumeAllToAll(connection, call);
    return {all_to_all.Unpermute(all_to_all.FromExperts({call.tensor("Rows")})[0])};
  }
};

Tensors Backward(const Call& call) {
  const Tensor& y_grad = call.tensor("Y@GRAD");
  const Connection connection(call, "the gradient of y", y_grad);
  RequireShape("the gradient of y", y_grad.shape(), WithWidth(call.shape("Ids"), -1));
  const AllToAll all_to_all = ResumeAllToAll(connection, call);
  all_to_all.RequireSameCall("the backward pass of the combine");
  return all_to_all.ToExperts(
      {all_to_all.Permute(connection.device().Input("the gradient of y", y_grad))});
}

const Operator kCombine = Describe<CombineRows>("collect", {"Rows", "Ids", "Layout", kTokenCounts},
                                                kGroupAttributes, {"Y"});
const GradientOperator kGradient{
    {"Ids", "Layout", kTokenCounts, paddle::Grad("Y")},
    {"Rows"},
    Backward,
    [](const Call& call) { return Shapes{{-1, call.shape("Y@GRAD").back()}}; },
    [](const Call& call) { return Dtypes{call.dtype("Y@GRAD")}; }};
const bool kRegistered = Register<kCombine, &kGradient>();

}  // namespace
}  // namespace paddle_moe
