// The five public routing operators.
#include "kernels/routing.h"

#include "bindings/device.h"
#include "bindings/inference.h"

namespace paddle_moe {
namespace {

struct NumberCount {
  static Shapes InferShapes(const Shape& numbers, int64_t upper_range) {
    RequireSlotCount("numbers", numbers);
    RequireBetween("upper_range", upper_range, 1, kMaxExperts);
    return {{upper_range}};
  }

  static Dtypes InferDtypes(DataType numbers) {
    RequireIntegers("numbers", numbers);
    return {numbers};
  }

  static Tensors Forward(const Tensor& numbers, int64_t upper_range) {
    const Device device("numbers", numbers);
    const Tensor counts =
        device.Empty(InferShapes(numbers.shape(), upper_range)[0], InferDtypes(numbers.dtype())[0]);
    device.Launch(CountSlots{AsSlots(numbers, upper_range), AsIntegers(counts)});
    return {counts};
  }
};

struct AssignPos {
  static Shapes InferShapes(const Shape& x, const Shape& cum_count, bool /*trims*/) {
    RequireSlotCount("x", x);
    RequireRank("cum_count", cum_count, 1);
    RequireSize("the length of cum_count", cum_count[0], kMaxExperts);
    return {{-1}};
  }

  static Dtypes InferDtypes(DataType x, DataType cum_count) {
    RequireIntegers("x", x);
    RequireIntegers("cum_count", cum_count);
    return {cum_count};
  }

  // Unless it `trims`, it does not wait for the device, and the result ends in unset values.
  static Tensors Forward(const Tensor& x, const Tensor& cum_count, bool trims) {
    InferShapes(x.shape(), cum_count.shape(), trims);
    const Device device("x", x);
    device.Input("cum_count", cum_count);
    const int64_t num_experts = cum_count.numel();
    const Tensor positions =
        device.Empty({x.numel()}, InferDtypes(x.dtype(), cum_count.dtype())[0]);
    const Tensor offsets = device.Empty({num_experts + 1}, DataType::INT32);
    device.Launch(SortSlots{.slots = AsSlots(x, num_experts),
                            .top_k = 1,
                            .offsets = Data<int32_t>(offsets),
                            .row_tokens = AsIntegers(positions)});
    if (!trims) return {positions};

    // The result's length has to come to the host anyway, so the counts are checked for free.
    const Numbers claimed_ends = ReadIntegers(cum_count), found = ReadIntegers(offsets);
    const int64_t* ends = found.data() + 1;
    for (int64_t e = 0; e < num_experts; ++e) {
      Require(claimed_ends[e] == ends[e], "cum_count[", e, "] is ", claimed_ends[e],
              " but x holds ", ends[e], " ids from 0 to ", e);
    }
    Shrink(positions, {ends[num_experts - 1]});
    return {positions};
  }
};

struct LimitByCapacity {
  static Shapes InferShapes(const Shape& expert_count, const Shape& capacity, int64_t n_worker) {
    RequireBetween("n_worker", n_worker, 1, kMaxExperts);
    RequireRank("capacity", capacity, 1);
    Require(MayEqual(NumElements(expert_count), NumElements({n_worker, capacity[0]})),
            "expert_count must hold n_worker * len(capacity) = ", n_worker, " * ", capacity[0],
            " counts, got shape ", expert_count);
    RequireSlotCount("expert_count", expert_count);
    return {expert_count};
  }

  static Dtypes InferDtypes(DataType expert_count, DataType capacity) {
    RequireIntegers("expert_count", expert_count);
    RequireIntegers("capacity", capacity);
    return {expert_count};
  }

  static Tensors Forward(const Tensor& expert_count, const Tensor& capacity, int64_t n_worker) {
    const Device device("expert_count", expert_count);
    const Tensor granted =
        device.Empty(InferShapes(expert_count.shape(), capacity.shape(), n_worker)[0],
                     InferDtypes(expert_count.dtype(), capacity.dtype())[0]);
    device.Launch(GrantCapacity{.requests = AsIntegers(expert_count),
                                .capacity = AsIntegers(device.Input("capacity", capacity)),
                                .granted = AsIntegers(granted),
                                .num_workers = static_cast<int32_t>(n_worker),
                                .size = static_cast<int32_t>(capacity.numel())});
    return {granted};
  }
};

struct PruneGate {
  static Shapes InferShapes(const Shape& gate_idx, const Shape& expert_count, int64_t n_expert,
                            int64_t n_worker) {
    RequireSlotCount("gate_idx", gate_idx);
    RequireBetween("n_expert", n_expert, 1, kMaxExperts);
    RequireBetween("n_worker", n_worker, 1, kMaxExperts);
    RequireBetween("n_expert * n_worker", n_expert * n_worker, 1, kMaxExperts);
    Require(MayEqual(NumElements(expert_count), n_expert * n_worker),
            "expert_count must hold n_expert * n_worker = ", n_expert * n_worker,
            " counts, got shape ", expert_count);
    return {gate_idx};
  }

  static Dtypes InferDtypes(DataType gate_idx, DataType expert_count) {
    RequireIntegers("gate_idx", gate_idx);
    RequireIntegers("expert_count", expert_count);
    return {gate_idx};
  }

  static Tensors Forward(const Tensor& gate_idx, const Tensor& expert_count, int64_t n_expert,
                         int64_t n_worker) {
    const Device device("gate_idx", gate_idx);
    const Tensor pruned =
        device.Empty(InferShapes(gate_idx.shape(), expert_count.shape(), n_expert, n_worker)[0],
                     InferDtypes(gate_idx.dtype(), expert_count.dtype())[0]);
    device.Launch(PruneSlots{.slots = AsSlots(gate_idx, n_expert * n_worker),
                             .quotas = AsIntegers(device.Input("expert_count", expert_count)),
                             .pruned = AsIntegers(pruned)});
    return {pruned};
  }
};

Tensor Widen(const Tensor& reals) {
  const DataType wide = Widened(reals.dtype());
  if (reals.dtype() == wide || reals.numel() == 0) return reals;
  return paddle::experimental::cast(reals, wide);
}

struct RandomRouting {
  static Shapes InferShapes(const Shape& topk_idx, const Shape& topk_value, const Shape& prob) {
    RequireShape("topk_idx", topk_idx, {-1, 2});
    RequireSlotCount("topk_idx", topk_idx);
    RequireShape("topk_value", topk_value, topk_idx);
    RequireShape("prob", prob, {topk_idx[0]});
    return {topk_idx};
  }

  static Dtypes InferDtypes(DataType topk_idx, DataType topk_value, DataType prob) {
    RequireIntegers("topk_idx", topk_idx);
    RequireReals("topk_value", topk_value);
    RequireReals("prob", prob);
    return {topk_idx};
  }

  static Tensors Forward(const Tensor& topk_idx, const Tensor& topk_value, const Tensor& prob) {
    const Device device("topk_idx", topk_idx);
    const Tensor kept =
        device.Empty(InferShapes(topk_idx.shape(), topk_value.shape(), prob.shape())[0],
                     InferDtypes(topk_idx.dtype(), topk_value.dtype(), prob.dtype())[0]);
    device.Launch(
        DropSecondChoices{.ids = AsIntegers(topk_idx),
                          .scores = AsReals(Widen(device.Input("topk_value", topk_value))),
                          .draws = AsReals(Widen(device.Input("prob", prob))),
                          .kept = AsIntegers(kept),
                          .size = static_cast<int32_t>(prob.numel())});
    return {kept};
  }
};

}  // namespace
}  // namespace paddle_moe

PD_BUILD_OP(paddle_moe_number_count)
    .Inputs({"Numbers"})
    .Attrs({"upper_range: int64_t"})
    .Outputs({"Counts"})
    .MOE_SET_FUNCTIONS(NumberCount, /*num_outputs=*/1);

PD_BUILD_OP(paddle_moe_assign_pos)
    .Inputs({"X", "CumCount"})
    .Attrs({"trims: bool"})
    .Outputs({"Positions"})
    .MOE_SET_FUNCTIONS(AssignPos, /*num_outputs=*/1);

PD_BUILD_OP(paddle_moe_limit_by_capacity)
    .Inputs({"ExpertCount", "Capacity"})
    .Attrs({"n_worker: int64_t"})
    .Outputs({"Granted"})
    .MOE_SET_FUNCTIONS(LimitByCapacity, /*num_outputs=*/1);

PD_BUILD_OP(paddle_moe_prune_gate_by_capacity)
    .Inputs({"GateIdx", "ExpertCount"})
    .Attrs({"n_expert: int64_t", "n_worker: int64_t"})
    .Outputs({"Pruned"})
    .MOE_SET_FUNCTIONS(PruneGate, /*num_outputs=*/1);

PD_BUILD_OP(paddle_moe_random_routing)
    .Inputs({"TopkIdx", "TopkValue", "Prob"})
    .Outputs({"Kept"})
    .MOE_SET_FUNCTIONS(RandomRouting, /*num_outputs=*/1);
