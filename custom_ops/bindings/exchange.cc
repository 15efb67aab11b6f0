// global_scatter and global_gather. Each is the other's inverse, and its gradient.
//
// Counts are numbered rank * experts + expert. At home, rows are sorted by that number; with their
// experts, they are sorted by expert and then by the rank that sent them.
#include "comm/handshake.h"

namespace paddle_moe {
namespace {

enum class Direction { kToExperts, kHome };

struct Counts {
  Numbers local;   // Of the rows that this rank has for each expert.
  Numbers global;  // Of the rows that each rank has for each of this rank's experts.
};

void RequireLikeSizes(Transport& transport, const Tensor& x, const Counts& counts) {
  enum { kLocalLength, kGlobalLength, kWidth, kDtype };
  const auto sizes = transport.AllGather({static_cast<int64_t>(counts.local.size()),
                                          static_cast<int64_t>(counts.global.size()), x.shape()[1],
                                          static_cast<int64_t>(x.dtype())});
  const Numbers& first = sizes[0];
  Require(first[kLocalLength] > 0 && first[kLocalLength] % transport.size() == 0,
          "the length of local_count must be a positive multiple of the group's ", transport.size(),
          " rank(s), got ", first[kLocalLength]);
  for (int rank = 0; rank < transport.size(); ++rank) {
    const Numbers& size = sizes[rank];
    Require(size[kLocalLength] == first[kLocalLength] && size[kGlobalLength] == first[kLocalLength],
            "local_count and global_count must have one length on all ranks: rank 0's local_count "
            "has ",
            first[kLocalLength], ", and rank ", rank, " has ", size[kLocalLength], " and ",
            size[kGlobalLength]);
    Require(size[kWidth] == first[kWidth] && size[kDtype] == first[kDtype], "x has rows of ",
            first[kWidth], " ", static_cast<DataType>(first[kDtype]), " on rank 0, but of ",
            size[kWidth], " ", static_cast<DataType>(size[kDtype]), " on rank ", rank);
  }
}

// Every rank checks every rank's counts, so that all raise alike and none is left waiting.
void RequireAgreement(Transport& transport, const Tensor& x, const Counts& counts,
                      Direction direction) {
  RequireLikeSizes(transport, x, counts);
  Numbers record = counts.local;
  record.insert(record.end(), counts.global.begin(), counts.global.end());
  record.push_back(x.shape()[0]);
  const auto records = transport.AllGather(record);
  const int64_t length = counts.local.size(), experts = length / transport.size();

  for (int rank = 0; rank < transport.size(); ++rank) {
    int64_t totals[2] = {};
    const char* names[] = {"local_count", "global_count"};
    for (int64_t i = 0; i < 2 * length; ++i) {
      const int64_t count = records[rank][i];
      Require(0 <= count && count <= kMaxSlots, names[i / length], "[", i % length, "] on rank ",
              rank, " must be between 0 and ", kMaxSlots, ", got ", count);
      totals[i / length] += count;
    }
    const int of_x = direction == Direction::kHome;
    Require(totals[of_x] == records[rank].back(), names[of_x], " on rank ", rank, " sums to ",
            totals[of_x], ", but x there has ", records[rank].back(), " rows");
  }
  for (int rank = 0; rank < transport.size(); ++rank) {
    for (int64_t i = 0; i < length; ++i) {
      const int64_t peer = i / experts, at = rank * experts + i % experts;
      Require(records[rank][i] == records[peer][length + at], "local_count[", i, "] on rank ", rank,
              " is ", records[rank][i], ", but global_count[", at, "] on rank ", peer, " is ",
              records[peer][length + at]);
    }
  }
}

Tensor Move(Transport& transport, const Tensor& given, const Counts& counts, Direction direction) {
  const Device& device = transport.device();
  const Tensor x = device.Input("x", given);
  const bool leaves_home = direction == Direction::kToExperts;
  const int64_t rows = Total(leaves_home ? counts.global : counts.local);
  const Tensor moved = device.Empty({rows, x.shape()[1]}, x.dtype());
  const auto queue = [&](bool sends, int peer, int64_t& first, int64_t count) {
    sends ? transport.SendRows(peer, x, first, count)
          : transport.ReceiveRows(peer, moved, first, count);
    first += count;
  };
  const int64_t length = counts.local.size(), experts = length / transport.size();
  for (int64_t i = 0, at_home = 0, with_experts = 0; i < length; ++i) {
    const int64_t sender = i % transport.size(), expert = i / transport.size();
    queue(leaves_home, i / experts, at_home, counts.local[i]);
    queue(!leaves_home, sender, with_experts, counts.global[sender * experts + expert]);
  }
  transport.Transfer();
  return moved;
}

Tensors Checked(const Call& call, const std::string& step, const Tensor& x, Direction direction) {
  const Connection connection(call, "x", x);
  const Counts counts{ReadIntegers(call.tensor("LocalCount")),
                      ReadIntegers(call.tensor("GlobalCount"))};
  ShakeHands(connection.transport(), Header(step));
  RequireAgreement(connection.transport(), x, counts, direction);
  return {Move(connection.transport(), x, counts, direction)};
}

template <Direction kDirection>
struct Exchange {
  static constexpr bool kLeavesHome = kDirection == Direction::kToExperts;
  static std::string Name() { return kLeavesHome ? "global_scatter" : "global_gather"; }

  static Shapes InferShapes(const Call& call) {
    RequireRank("x", call.shape("X"), 2);
    RequireRank("local_count", call.shape("LocalCount"), 1);
    RequireRank("global_count", call.shape("GlobalCount"), 1);
    return {{-1, call.shape("X")[1]}};
  }

  static Dtypes InferDtypes(const Call& call) {
    const DataType x = call.dtype("X");
    Require(IsReal(x) || IsInteger(x), "x must be of a float type, int32 or int64, got ", x);
    RequireIntegers("local_count", call.dtype("LocalCount"));
    RequireIntegers("global_count", call.dtype("GlobalCount"));
    return {x};
  }

  static Tensors Run(const Call& call) {
    InferShapes(call);
    InferDtypes(call);
    return Checked(call, Name(), call.tensor("X"), kDirection);
  }

  static Tensors Backward(const Call& call) {
    return Checked(call, "the backward pass of " + Name(), call.tensor("Moved@GRAD"),
                   kLeavesHome ? Direction::kHome : Direction::kToExperts);
  }
};

using Scatter = Exchange<Direction::kToExperts>;
using Gather = Exchange<Direction::kHome>;

template <typename Op>
GradientOperator GradientOf() {
  return {{"LocalCount", "GlobalCount", paddle::Grad("Moved")},
          {"X"},
          Op::Backward,
          [](const Call& call) { return Shapes{{-1, call.shape("Moved@GRAD")[1]}}; },
          [](const Call& call) { return Dtypes{call.dtype("Moved@GRAD")}; }};
}

const Names kInputs{"X", "LocalCount", "GlobalCount"};
const Operator kScatter = Describe<Scatter>("global_scatter", kInputs, kGroupAttributes, {"Moved"});
const Operator kGather = Describe<Gather>("global_gather", kInputs, kGroupAttributes, {"Moved"});
const GradientOperator kScatterGradient = GradientOf<Scatter>();
const GradientOperator kGatherGradient = GradientOf<Gather>();
const bool kRegistered =
    Register<kScatter, &kScatterGradient>() && Register<kGather, &kGatherGradient>();

}  // namespace
}  // namespace paddle_moe
