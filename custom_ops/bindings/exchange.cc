// global_scatter and global_gather. Each is the other's inverse, and its gradient.
//
// Counts are numbered rank * experts + expert. At home, rows are sorted by that number; with their
// experts, they are sorted by expert and then by the rank that sent them.
#include "bindings/inference.h"
#include "bindings/peers.h"

namespace paddle_moe {
namespace {

enum class Direction { kToExperts, kHome };

struct Counts {
  Numbers local;   // Of the rows that this rank has for each expert.
  Numbers global;  // Of the rows that each rank has for each of this rank's experts.
};

void RequireLikeSizes(Peers& peers, const Tensor& x, const Counts& counts) {
  enum { kLocalLength, kGlobalLength, kWidth, kDtype };
  const auto sizes = peers.AllGather({static_cast<int64_t>(counts.local.size()),
                                      static_cast<int64_t>(counts.global.size()), x.shape()[1],
                                      static_cast<int64_t>(x.dtype())});
  const Numbers& first = sizes[0];
  Require(first[kLocalLength] > 0 && first[kLocalLength] % peers.size() == 0,
          "the length of local_count must be a positive multiple of the group's ", peers.size(),
          " rank(s), got ", first[kLocalLength]);
  for (int rank = 0; rank < peers.size(); ++rank) {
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
void RequireAgreement(Peers& peers, const Tensor& x, const Counts& counts, Direction direction) {
  RequireLikeSizes(peers, x, counts);
  Numbers record = counts.local;
  record.insert(record.end(), counts.global.begin(), counts.global.end());
  record.push_back(x.shape()[0]);
  const auto records = peers.AllGather(record);
  const int64_t length = counts.local.size(), experts = length / peers.size();

  for (int rank = 0; rank < peers.size(); ++rank) {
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
  for (int rank = 0; rank < peers.size(); ++rank) {
    for (int64_t i = 0; i < length; ++i) {
      const int64_t peer = i / experts, at = rank * experts + i % experts;
      Require(records[rank][i] == records[peer][length + at], "local_count[", i, "] on rank ", rank,
              " is ", records[rank][i], ", but global_count[", at, "] on rank ", peer, " is ",
              records[peer][length + at]);
    }
  }
}

Tensor Move(const Device& device, Peers& peers, const Tensor& x, const Counts& counts,
            Direction direction) {
  const bool leaves_home = direction == Direction::kToExperts;
  const int64_t rows = Total(leaves_home ? counts.global : counts.local);
  const Tensor moved = device.Empty({rows, x.shape()[1]}, x.dtype());
  const auto queue = [&](bool sends, int peer, int64_t& first, int64_t count) {
    sends ? peers.SendRows(peer, x, first, count) : peers.ReceiveRows(peer, moved, first, count);
    first += count;
  };
  const int64_t length = counts.local.size(), experts = length / peers.size();
  for (int64_t i = 0, at_home = 0, with_experts = 0; i < length; ++i) {
    const int64_t sender = i % peers.size(), expert = i / peers.size();
    queue(leaves_home, i / experts, at_home, counts.local[i]);
    queue(!leaves_home, sender, with_experts, counts.global[sender * experts + expert]);
  }
  peers.Transfer();
  return moved;
}

template <Direction kDirection>
struct Exchange {
  static Shapes InferShapes(const Shape& x, const Shape& local_count, const Shape& global_count,
                            int /*group_id*/) {
    RequireRank("x", x, 2);
    RequireRank("local_count", local_count, 1);
    RequireRank("global_count", global_count, 1);
    return {{-1, x[1]}};
  }

  static Dtypes InferDtypes(DataType x, DataType local_count, DataType global_count) {
    Require(IsReal(x) || IsInteger(x), "x must be of a float type, int32 or int64, got ", x);
    RequireIntegers("local_count", local_count);
    RequireIntegers("global_count", global_count);
    return {x};
  }

  static Tensors Forward(const Tensor& x, const Tensor& local_count, const Tensor& global_count,
                         int group_id) {
    InferShapes(x.shape(), local_count.shape(), global_count.shape(), group_id);
    InferDtypes(x.dtype(), local_count.dtype(), global_count.dtype());
    const Device device("x", OnGroupsDevice(x, group_id));
    Peers peers(device, group_id);
    const Counts counts{ReadIntegers(local_count), ReadIntegers(global_count)};
    RequireAgreement(peers, x, counts, kDirection);
    return {Move(device, peers, x, counts, kDirection)};
  }

  static Shapes InferGradShapes(const Shape&, const Shape&, const Shape& grad, int) {
    return {{-1, grad[1]}};
  }

  static Dtypes InferGradDtypes(DataType, DataType, DataType grad) { return {grad}; }

  static Tensors Backward(const Tensor& local_count, const Tensor& global_count, const Tensor& grad,
                          int group_id) {
    const Device device("the gradient", OnGroupsDevice(grad, group_id));
    Peers peers(device, group_id);
    const Counts counts{ReadIntegers(local_count), ReadIntegers(global_count)};
    const bool went_home = kDirection == Direction::kHome;
    RequireShape("the gradient", grad.shape(),
                 {Total(went_home ? counts.local : counts.global), -1});
    return {
        Move(device, peers, grad, counts, went_home ? Direction::kToExperts : Direction::kHome)};
  }
};

using Scatter = Exchange<Direction::kToExperts>;
using Gather = Exchange<Direction::kHome>;

}  // namespace
}  // namespace paddle_moe

#define MOE_REGISTER_EXCHANGE(name, Name)                           \
  PD_BUILD_OP(name)                                                 \
      .Inputs({"X", "LocalCount", "GlobalCount"})                   \
      .Attrs({MOE_GROUP_ATTRIBUTES})                                \
      .Outputs({"Moved"})                                           \
      .MOE_SET_FUNCTIONS(Name, /*num_outputs=*/1);                  \
  PD_BUILD_GRAD_OP(name)                                            \
      .Inputs({"LocalCount", "GlobalCount", paddle::Grad("Moved")}) \
      .Attrs({MOE_GROUP_ATTRIBUTES})                                \
      .Outputs({paddle::Grad("X")})                                 \
      .MOE_SET_GRAD_FUNCTIONS(Name)

MOE_REGISTER_EXCHANGE(paddle_moe_global_scatter, Scatter);
MOE_REGISTER_EXCHANGE(paddle_moe_global_gather, Gather);
