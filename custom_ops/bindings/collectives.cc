// Sharing out rows that all ranks of a group hold, joining the shares, and summing over ranks.
// Unlike Paddle's own, these take uneven and empty shares, and work on gloo in static programs.
#include "bindings/inference.h"
#include "bindings/peers.h"
#include "kernels/dispatch.h"

namespace paddle_moe {
namespace {

// Consecutive shares of the rows of a tensor of any shape.
class Shares {
 public:
  Shares(const Tensor& on_device, const Shape& whole, int group_id)
      : device_("x", OnGroupsDevice(on_device, group_id)),
        peers_(device_, group_id),
        rows_(NumElements(WithWidth(whole, 1))) {}

  Tensor Take(const Tensor& whole) const {
    const int rank = peers_.rank();
    const Tensor share = device_.Empty({Size(rank), whole.shape().back()}, whole.dtype());
    if (share.numel() == 0) return share;
    device_.Launch(CopyBytes{Data<char>(whole) + First(rank) * RowBytes(whole), Data(share),
                             Size(rank) * RowBytes(whole)});
    return share;
  }

  Tensor Join(const Tensor& share, const Shape& shape) {
    RequireShape("this rank's share", share.shape(), {Size(peers_.rank()), -1});
    const Tensor whole = device_.Empty(WithWidth(shape, share.shape()[1]), share.dtype());
    for (int peer = 0; peer < peers_.size(); ++peer) {
      peers_.SendRows(peer, share, 0, Size(peers_.rank()));
      peers_.ReceiveRows(peer, whole, First(peer), Size(peer));
    }
    peers_.Transfer();
    return whole;
  }

 private:
  int64_t First(int rank) const { return rows_ * rank / peers_.size(); }
  int64_t Size(int rank) const { return First(rank + 1) - First(rank); }

  Device device_;
  Peers peers_;
  int64_t rows_;
};

struct TakeShare {
  static Shapes InferShapes(const Shape& x, int /*group_id*/) {
    Require(!x.empty(), "x must have shape [..., width], got a scalar");
    return {{-1, x.back()}};
  }

  static Dtypes InferDtypes(DataType x) { return {x}; }

  static Tensors Forward(const Tensor& x, int group_id) {
    InferShapes(x.shape(), group_id);
    return {Shares(x, x.shape(), group_id).Take(x)};
  }

  static Tensors Backward(const Tensor& x, const Tensor& grad, int group_id) {
    return {Shares(grad, x.shape(), group_id).Join(grad, x.shape())};
  }
};

// The result has the shape of `like`, but for its width.
struct JoinShares {
  static Shapes InferShapes(const Shape& share, const Shape& like, int /*group_id*/) {
    return {WithWidth(like, share.back())};
  }

  static Dtypes InferDtypes(DataType share, DataType /*like*/) { return {share}; }

  static Tensors Forward(const Tensor& share, const Tensor& like, int group_id) {
    return {Shares(share, like.shape(), group_id).Join(share, like.shape())};
  }

  static Shapes InferGradShapes(const Shape& grad, int) { return {{-1, grad.back()}}; }
  static Dtypes InferGradDtypes(DataType grad) { return {grad}; }

  // Every rank computes the same from the whole, so each has the whole gradient already.
  static Tensors Backward(const Tensor& grad, int group_id) {
    return {Shares(grad, grad.shape(), group_id).Take(grad)};
  }
};

struct SumOverRanks {
  static Shapes InferShapes(const Shape& x, int /*group_id*/) { return {x}; }
  static Dtypes InferDtypes(DataType x) { return {x}; }

  static Tensors Forward(const Tensor& x, int group_id) {
    if (group_id == Peers::kAlone) return {paddle::experimental::assign(x)};
    const Device device("x", x);
    const Tensor sum = device.Empty(x.shape(), x.dtype());
    Peers(device, group_id).AllReduce(x, sum);
    return {sum};
  }
};

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_take_share)
    .Inputs({"X"})
    .Attrs({MOE_GROUP_ATTRIBUTES})
    .Outputs({"Share"})
    .MOE_SET_FUNCTIONS(TakeShare, /*num_outputs=*/1);

PD_BUILD_GRAD_OP(paddle_moe_take_share)
    .Inputs({"X", paddle::Grad("Share")})
    .Attrs({MOE_GROUP_ATTRIBUTES})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(paddle_moe::TakeShare::Backward));

PD_BUILD_OP(paddle_moe_join_shares)
    .Inputs({"Share", "Like"})
    .Attrs({MOE_GROUP_ATTRIBUTES})
    .Outputs({"Whole"})
    .MOE_SET_FUNCTIONS(JoinShares, /*num_outputs=*/1);

PD_BUILD_GRAD_OP(paddle_moe_join_shares)
    .Inputs({paddle::Grad("Whole")})
    .Attrs({MOE_GROUP_ATTRIBUTES})
    .Outputs({paddle::Grad("Share")})
    .MOE_SET_GRAD_FUNCTIONS(JoinShares);

PD_BUILD_OP(paddle_moe_sum_over_ranks)
    .Inputs({"X"})
    .Attrs({MOE_GROUP_ATTRIBUTES})
    .Outputs({"Sum"})
    .MOE_SET_FUNCTIONS(SumOverRanks, /*num_outputs=*/1);
