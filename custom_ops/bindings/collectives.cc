// Sharing out rows that all ranks of a group hold, joining the shares, summing over ranks, and the
// handshake alone. Unlike Paddle's own, these take uneven and empty shares, and work on gloo in
// static programs.
#include "comm/handshake.h"

namespace paddle_moe {
namespace {

// Consecutive shares of the rows of a tensor of any shape.
class Shares {
 public:
  Shares(const Call& call, const Tensor& given, const Shape& whole)
      : connection_(call, "x", given),
        given_(connection_.device().Input("x", given)),
        whole_(WithWidth(whole, given.shape().back())),
        rows_(NumElements(WithWidth(whole, 1))) {}

  Tensor Take() const {
    const int rank = connection_.transport().rank();
    const Tensor share = connection_.device().Empty({Size(rank), whole_.back()}, given_.dtype());
    if (share.numel() == 0) return share;
    connection_.device().Launch(
        CopyBytes{Data<char>(given_) + First(rank) * RowBytes(given_), Data(share), Bytes(share)});
    return share;
  }

  Tensor Join() const {
    Transport& transport = connection_.transport();
    RequireShape("this rank's share", given_.shape(), {Size(transport.rank()), -1});
    const Tensor whole = connection_.device().Empty(whole_, given_.dtype());
    for (int peer = 0; peer < transport.size(); ++peer) {
      transport.SendRows(peer, given_, 0, Size(transport.rank()));
      transport.ReceiveRows(peer, whole, First(peer), Size(peer));
    }
    transport.Transfer();
    return whole;
  }

 private:
  int64_t First(int rank) const { return rows_ * rank / connection_.transport().size(); }
  int64_t Size(int rank) const { return First(rank + 1) - First(rank); }

  Connection connection_;
  Tensor given_;
  Shape whole_;
  int64_t rows_;
};

struct TakeShare {
  static Shapes InferShapes(const Call& call) {
    Require(!call.shape("X").empty(), "x must have shape [..., width], got a scalar");
    return {{-1, call.shape("X").back()}};
  }

  static Dtypes InferDtypes(const Call& call) { return {call.dtype("X")}; }

  static Tensors Run(const Call& call) {
    InferShapes(call);
    return {Shares(call, call.tensor("X"), call.shape("X")).Take()};
  }

  static Tensors Backward(const Call& call) {
    return {Shares(call, call.tensor("Share@GRAD"), call.shape("X")).Join()};
  }
};

// The result has the shape of "Like", but for its width.
struct JoinShares {
  static Shapes InferShapes(const Call& call) {
    return {WithWidth(call.shape("Like"), call.shape("Share").back())};
  }

  static Dtypes InferDtypes(const Call& call) { return {call.dtype("Share")}; }

  static Tensors Run(const Call& call) {
    return {Shares(call, call.tensor("Share"), call.shape("Like")).Join()};
  }

  // Every rank computes the same from the whole, so each has the whole gradient already.
  static Tensors Backward(const Call& call) {
    return {Shares(call, call.tensor("Whole@GRAD"), call.shape("Whole@GRAD")).Take()};
  }
};

struct SumOverRanks {
  static Shapes InferShapes(const Call& call) { return {call.shape("X")}; }
  static Dtypes InferDtypes(const Call& call) { return {call.dtype("X")}; }

  static Tensors Run(const Call& call) {
    const Connection connection(call, "x", call.tensor("X"));
    const Tensor sum = connection.device().Empty(call.shape("X"), call.dtype("X"));
    connection.transport().AllReduce(connection.device().Input("x", call.tensor("X")), sum);
    return {sum};
  }
};

// The ranks must agree on the step, the layer, and the width and type of "Rows". Returns, on the
// host, the most that any rank has of the other two attributes.
Tensors RunHandshake(const Call& call) {
  const Connection connection(call, "the rows", call.tensor("Rows"));
  Header header(call.attribute<std::string>("step"));
  header.layer = call.attribute<int>("layer");
  header.width = call.shape("Rows").back(), header.dtype = call.dtype("Rows");
  header.wants_gradient = call.attribute<bool>("wants_gradient");
  header.depth = call.attribute<int>("depth");
  const Headers headers = ShakeHands(connection.transport(), header);
  return {HostTensor({headers.Most(&Header::wants_gradient)}),
          HostTensor({headers.Most(&Header::depth)})};
}

const Operator kTake = Describe<TakeShare>("take_share", {"X"}, kGroupAttributes, {"Share"});
const GradientOperator kTakeGradient{{"X", paddle::Grad("Share")}, {"X"}, TakeShare::Backward};
const Operator kJoin =
    Describe<JoinShares>("join_shares", {"Share", "Like"}, kGroupAttributes, {"Whole"});
const GradientOperator kJoinGradient{
    {paddle::Grad("Whole")},
    {"Share"},
    JoinShares::Backward,
    [](const Call& call) { return Shapes{{-1, call.shape("Whole@GRAD").back()}}; },
    [](const Call& call) { return Dtypes{call.dtype("Whole@GRAD")}; }};
const Operator kSum = Describe<SumOverRanks>("sum_over_ranks", {"X"}, kGroupAttributes, {"Sum"});
const Operator kHandshake{
    "handshake",
    {"Rows"},
    Joined({"step: std::string", "layer: int", "wants_gradient: bool", "depth: int"},
           kGroupAttributes),
    {"WantsGradient", "Depth"},
    RunHandshake};
const bool kRegistered = Register<kTake, &kTakeGradient>() && Register<kJoin, &kJoinGradient>() &&
                         Register<kSum>() && Register<kHandshake>();

}  // namespace
}  // namespace paddle_moe
