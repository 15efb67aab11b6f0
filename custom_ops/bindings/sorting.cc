// For experts that are ordinary Layers, in dygraph: their rows, sorted, and the way back.
#include "bindings/device.h"
#include "kernels/dispatch.h"

namespace paddle_moe {
namespace {

// Waits for the device, unless it is given the host's count of each expert's slots. With `pads`,
// the rows end with one for each expert that has none, whose token and slot are -1.
Tensors Sort(const Tensor& ids, const Optional<Tensor>& known_counts, int num_experts, bool pads) {
  RequireIntegers("ids", ids.dtype());
  RequireSlotCount("ids", ids.shape());
  Require(!ids.shape().empty() && ids.shape().back() > 0,
          "ids must hold at least one choice for each token, got shape ", ids.shape());
  const Device device("ids", ids);
  const Tensor slot_rows = device.Empty(ids.shape(), DataType::INT32);
  const Tensor offsets = device.Empty({num_experts + 1}, DataType::INT32);
  const auto sort = [&](int32_t slots_per_index) {
    const Tensor index = device.Empty({ids.numel() + num_experts, 1}, DataType::INT32);
    device.Launch(SortSlots{.slots = AsSlots(ids, num_experts),
                            .top_k = slots_per_index,
                            .offsets = Data<int32_t>(offsets),
                            .row_tokens = AsIntegers(index),
                            .slot_rows = Data<int32_t>(slot_rows)});
    return index;
  };
  const Tensor row_tokens = sort(ids.shape().back()), row_slots = sort(1);

  Numbers counts = ReadIntegers(known_counts ? *known_counts : offsets);
  if (!known_counts) {
    std::adjacent_difference(counts.begin(), counts.end(), counts.begin());
    counts.erase(counts.begin());
  }
  const int64_t rows = Total(counts),
                extra = pads ? std::count(counts.begin(), counts.end(), 0) : 0;
  const std::vector<int32_t> nowhere(extra, -1);
  for (const Tensor& index : {row_tokens, row_slots}) {
    if (extra > 0) device.Launch(CopyBytes{nowhere.data(), Data<int32_t>(index) + rows, 4 * extra});
    Shrink(index, {rows + extra, 1});
  }
  return {slot_rows, row_tokens, row_slots, HostTensor(counts)};
}

// Row i of the result is the sum of the rows x[index[i, :]], leaving out -1.
Tensors SumRows(const Tensor& x, const Tensor& index) {
  const Device device("ids", index);  // Not x, which may be empty and so on any device.
  const Tensor sums = device.Empty(WithWidth(index.shape(), x.shape().back()), x.dtype());
  device.SumRows(device.Input("x", x), Data<int32_t>(index), index.shape().back(), sums);
  return {sums};
}

// `inverse` lists, for each row of x, the rows of the result that hold it.
Tensors Pick(const Tensor& x, const Tensor& index, const Tensor& inverse) {
  RequireShape("the rows", x.shape(), WithWidth(inverse.shape(), -1));
  return SumRows(x, index);
}

Tensors PickBackward(const Tensor& inverse, const Tensor& grad) { return SumRows(grad, inverse); }

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_sort_slots)
    .Inputs({"Ids", paddle::Optional("KnownCounts")})
    .Attrs({"num_experts: int", "pads: bool"})
    .Outputs({"SlotRows", "RowTokens", "RowSlots", "Counts"})
    .SetKernelFn(PD_KERNEL(paddle_moe::Sort));

PD_BUILD_OP(paddle_moe_pick_rows)
    .Inputs({"X", "Index", "Inverse"})
    .Outputs({"Picked"})
    .SetKernelFn(PD_KERNEL(paddle_moe::Pick));

PD_BUILD_GRAD_OP(paddle_moe_pick_rows)
    .Inputs({"Inverse", paddle::Grad("Picked")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(paddle_moe::PickBackward));
