// The five public routing operators.
#include "kernels/routing.h"

#include "bindings/device.h"
#include "bindings/operator.h"

namespace paddle_moe {
namespace {

// Checks the call as a static program would, and makes room for its one result.
template <typename Op>
Tensor NewResult(const Device& device, const Call& call) {
  const Shape shape = Op::InferShapes(call)[0];
  return device.Empty(shape, Op::InferDtypes(call)[0]);
}

struct NumberCount {
  static Shapes InferShapes(const Call& call) {
    const int64_t upper_range = call.attribute<int64_t>("upper_range");
    RequireSlotCount("numbers", call.shape("Numbers"));
    RequireBetween("upper_range", upper_range, 1, kMaxExperts);
    return {{upper_range}};
  }

  static Dtypes InferDtypes(const Call& call) {
    RequireIntegers("numbers", call.dtype("Numbers"));
    return {call.dtype("Numbers")};
  }

  static Tensors Run(const Call& call) {
    const Device device("numbers", call.tensor("Numbers"));
    const Tensor counts = NewResult<NumberCount>(device, call);
    const Tensor numbers = device.Input("numbers", call.tensor("Numbers"));
    device.Launch(CountSlots{AsSlots(numbers, counts.numel()), AsIntegers(counts)});
    return {counts};
  }
};

struct AssignPos {
  static Shapes InferShapes(const Call& call) {
    const Shape cum_count = call.shape("CumCount");
    RequireSlotCount("x", call.shape("X"));
    RequireRank("cum_count", cum_count, 1);
    RequireSize("the length of cum_count", cum_count[0], kMaxExperts);
    return {{-1}};
  }

  static Dtypes InferDtypes(const Call& call) {
    RequireIntegers("x", call.dtype("X"));
    RequireIntegers("cum_count", call.dtype("CumCount"));
    return {call.dtype("CumCount")};
  }

  // Unless it "trims", it does not wait for the device, and the result ends in unset values.
  static Tensors Run(const Call& call) {
    InferShapes(call);
    const Device device("x", call.tensor("X"));
    const Tensor x = device.Input("x", call.tensor("X"));
    const Tensor cum_count = device.Input("cum_count", call.tensor("CumCount"));
    const int64_t num_experts = cum_count.numel();
    const Tensor positions = device.Empty({x.numel()}, InferDtypes(call)[0]);
    const Tensor offsets = device.Empty({num_experts + 1}, DataType::INT32);
    device.Launch(SortSlots{.slots = AsSlots(x, num_experts),
                            .top_k = 1,
                            .offsets = Data<int32_t>(offsets),
                            .row_tokens = AsIntegers(positions)});
    if (!call.attribute<bool>("trims")) return {positions};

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
  static Shapes InferShapes(const Call& call) {
    const Shape expert_count = call.shape("ExpertCount"), capacity = call.shape("Capacity");
    const int64_t n_worker = call.attribute<int64_t>("n_worker");
    RequireBetween("n_worker", n_worker, 1, kMaxExperts);
    RequireRank("capacity", capacity, 1);
    Require(MayEqual(NumElements(expert_count), NumElements({n_worker, capacity[0]})),
            "expert_count must hold n_worker * len(capacity) = ", n_worker, " * ", capacity[0],
            " counts, got shape ", expert_count);
    RequireSlotCount("expert_count", expert_count);
    return {expert_count};
  }

  static Dtypes InferDtypes(const Call& call) {
    RequireIntegers("expert_count", call.dtype("ExpertCount"));
    RequireIntegers("capacity", call.dtype("Capacity"));
    return {call.dtype("ExpertCount")};
  }

  static Tensors Run(const Call& call) {
    const Device device("expert_count", call.tensor("ExpertCount"));
    const Tensor granted = NewResult<LimitByCapacity>(device, call);
    const Tensor requests = device.Input("expert_count", call.tensor("ExpertCount"));
    const Tensor capacity = device.Input("capacity", call.tensor("Capacity"));
    device.Launch(
        GrantCapacity{.requests = AsIntegers(requests),
                      .capacity = AsIntegers(capacity),
                      .granted = AsIntegers(granted),
                      .num_workers = static_cast<int32_t>(call.attribute<int64_t>("n_worker")),
                      .size = static_cast<int32_t>(capacity.numel())});
    return {granted};
  }
};

struct PruneGate {
  static Shapes InferShapes(const Call& call) {
    const Shape expert_count = call.shape("ExpertCount");
    const int64_t n_expert = call.attribute<int64_t>("n_expert");
    const int64_t n_worker = call.attribute<int64_t>("n_worker");
    RequireSlotCount("gate_idx", call.shape("GateIdx"));
    RequireBetween("n_expert", n_expert, 1, kMaxExperts);
    RequireBetween("n_worker", n_worker, 1, kMaxExperts);
    RequireBetween("n_expert * n_worker", n_expert * n_worker, 1, kMaxExperts);
    Require(MayEqual(NumElements(expert_count), n_expert * n_worker),
            "expert_count must hold n_expert * n_worker = ", n_expert * n_worker,
            " counts, got shape ", expert_count);
    return {call.shape("GateIdx")};
  }

  static Dtypes InferDtypes(const Call& call) {
    RequireIntegers("gate_idx", call.dtype("GateIdx"));
    RequireIntegers("expert_count", call.dtype("ExpertCount"));
    return {call.dtype("GateIdx")};
  }

  static Tensors Run(const Call& call) {
    const Device device("gate_idx", call.tensor("GateIdx"));
    const Tensor pruned = NewResult<PruneGate>(device, call);
    const Tensor ids = device.Input("gate_idx", call.tensor("GateIdx"));
    const Tensor quotas = device.Input("expert_count", call.tensor("ExpertCount"));
    device.Launch(PruneSlots{.slots = AsSlots(ids, quotas.numel()),
                             .quotas = AsIntegers(quotas),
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
  static Shapes InferShapes(const Call& call) {
    const Shape topk_idx = call.shape("TopkIdx");
    RequireShape("topk_idx", topk_idx, {-1, 2});
    RequireSlotCount("topk_idx", topk_idx);
    RequireShape("topk_value", call.shape("TopkValue"), topk_idx);
    RequireShape("prob", call.shape("Prob"), {topk_idx[0]});
    return {topk_idx};
  }

  static Dtypes InferDtypes(const Call& call) {
    RequireIntegers("topk_idx", call.dtype("TopkIdx"));
    RequireReals("topk_value", call.dtype("TopkValue"));
    RequireReals("prob", call.dtype("Prob"));
    return {call.dtype("TopkIdx")};
  }

  static Tensors Run(const Call& call) {
    const Device device("topk_idx", call.tensor("TopkIdx"));
    const Tensor kept = NewResult<RandomRouting>(device, call);
    const Tensor ids = device.Input("topk_idx", call.tensor("TopkIdx"));
    const Tensor scores = Widen(device.Input("topk_value", call.tensor("TopkValue")));
    const Tensor draws = Widen(device.Input("prob", call.tensor("Prob")));
    device.Launch(DropSecondChoices{.ids = AsIntegers(ids),
                                    .scores = AsReals(scores),
                                    .draws = AsReals(draws),
                                    .kept = AsIntegers(kept),
                                    .size = static_cast<int32_t>(draws.numel())});
    return {kept};
  }
};

const Operator kNumberCount =
    Describe<NumberCount>("number_count", {"Numbers"}, {"upper_range: int64_t"}, {"Counts"});
const Operator kAssignPos =
    Describe<AssignPos>("assign_pos", {"X", "CumCount"}, {"trims: bool"}, {"Positions"});
const Operator kLimitByCapacity = Describe<LimitByCapacity>(
    "limit_by_capacity", {"ExpertCount", "Capacity"}, {"n_worker: int64_t"}, {"Granted"});
const Operator kPruneGate =
    Describe<PruneGate>("prune_gate_by_capacity", {"GateIdx", "ExpertCount"},
                        {"n_expert: int64_t", "n_worker: int64_t"}, {"Pruned"});
const Operator kRandomRouting =
    Describe<RandomRouting>("random_routing", {"TopkIdx", "TopkValue", "Prob"}, {}, {"Kept"});
const bool kRegistered = Register<kNumberCount>() && Register<kAssignPos>() &&
                         Register<kLimitByCapacity>() && Register<kPruneGate>() &&
                         Register<kRandomRouting>();

}  // namespace
}  // namespace paddle_moe
