// For experts that are ordinary Layers, in dygraph: their rows, sorted, and the way back.
#include "bindings/device.h"
#include "bindings/operator.h"

namespace paddle_moe {
namespace {

// Waits for the device, unless it is given the host's count of each expert's slots.
Tensors Sort(const Call& call) {
  const int num_experts = call.attribute<int>("num_experts");
  const Shape shape = call.shape("Ids");
  RequireIntegers("ids", call.dtype("Ids"));
  RequireSlotCount("ids", shape);
  Require(!shape.empty() && shape.back() > 0,
          "ids must hold at least one choice for each token, got shape ", shape);
  const Device device("ids", call.tensor("Ids"));
  const Tensor ids = device.Input("ids", call.tensor("Ids"));
  const Tensor slot_rows = device.Empty(shape, DataType::INT32);
  const Tensor offsets = device.Empty({num_experts + 1}, DataType::INT32);
  const auto sort = [&](int32_t slots_per_index) {
    const Tensor index = device.Empty({ids.numel(), 1}, DataType::INT32);
    device.Launch(SortSlots{.slots = AsSlots(ids, num_experts),
                            .top_k = slots_per_index,
                            .offsets = Data<int32_t>(offsets),
                            .row_tokens = AsIntegers(index),
                            .slot_rows = Data<int32_t>(slot_rows)});
    return index;
  };
  const Tensor row_tokens = sort(shape.back()), row_slots = sort(1);

  const Tensor* known_counts = call.optional("KnownCounts");
  Numbers counts = ReadIntegers(known_counts ? *known_counts : offsets);
  if (!known_counts) {
    std::adjacent_difference(counts.begin(), counts.end(), counts.begin());
    counts.erase(counts.begin());
  }
  for (const Tensor& index : {row_tokens, row_slots}) Shrink(index, {Total(counts), 1});
  return {slot_rows, row_tokens, row_slots, HostTensor(counts)};
}

// Row i of the result is the sum of the rows x[index[i, :]], leaving out -1.
Tensors SumRows(const Tensor& x, const Tensor& index) {
  // Not x first, which may be empty and so on any device.
  const Device device("ids", index, GemmBackend::kAuto, &x);
  const Tensor sums = device.Empty(WithWidth(index.shape(), x.shape().back()), x.dtype());
  device.SumRows(device.Input("x", x), Data<int32_t>(index), index.shape().back(), sums);
  return {sums};
}

// "Inverse" lists, for each row of x, the rows of the result that hold it.
Tensors Pick(const Call& call) {
  RequireShape("the rows", call.shape("X"), WithWidth(call.shape("Inverse"), -1));
  return SumRows(call.tensor("X"), call.tensor("Index"));
}

Tensors PickBackward(const Call& call) {
  return SumRows(call.tensor("Picked@GRAD"), call.tensor("Inverse"));
}

const Operator kSort{"sort_slots",
                     {"Ids", paddle::Optional("KnownCounts")},
                     {"num_experts: int"},
                     {"SlotRows", "RowTokens", "RowSlots", "Counts"},
                     Sort};
const Operator kPick{"pick_rows", {"X", "Index", "Inverse"}, {}, {"Picked"}, Pick};
const GradientOperator kPickGradient{{"Inverse", paddle::Grad("Picked")}, {"X"}, PickBackward};
const bool kRegistered = Register<kSort>() && Register<kPick, &kPickGradient>();

}  // namespace
}  // namespace paddle_moe
