// All that the layer operator keeps for its backward pass, laid out in one tensor: each output of
// an operator costs Paddle several microseconds.
#pragma once

#include <array>

#include "bindings/expert_pass.h"
#include "bindings/router_pass.h"

namespace paddle_moe {

class Record {
 public:
  // `gating` is null where the caller has done the routing.
  Record(const Gating* gating, const ExpertWeights& weights, const Batch& batch,
         bool keep_pre_activation) {
    const int64_t rows = batch.num_rows, slots = batch.num_slots;
    const int64_t narrow = phi::SizeOf(weights.dtype), wide = phi::SizeOf(Widened(weights.dtype));
    const int64_t pre_activation_bytes = keep_pre_activation * rows * weights.d_up() * narrow;
    Reserve(kPreActivation, pre_activation_bytes);
    Reserve(kNarrowedX, keep_pre_activation * rows * weights.up.rank * narrow);
    Reserve(kNarrowedActivated, keep_pre_activation * rows * weights.down.rank * narrow);
    Reserve(kLayout, LayoutWords(weights, slots, rows) * sizeof(int32_t));
    if (!gating) return;
    Reserve(kIds, slots * sizeof(int64_t));
    Reserve(kScores, slots * wide);
    const int64_t logit_bytes = wide * gating->num_tokens * gating->num_experts;
    Reserve(kLogits, gating->BackwardNeedsLogits() * logit_bytes);
    const bool can_borrow = logit_bytes <= pre_activation_bytes;
    room_for_logits_ = can_borrow ? kPreActivation : kPassingLogits;
    Reserve(kPassingLogits, (!can_borrow && logit_bytes <= kFewBytes) * logit_bytes);
    Reserve(kCounts, gating->NumCounts() * sizeof(int32_t));
    Reserve(kLoss, wide);
  }

  int64_t bytes() const { return bytes_; }

  Kept KeptIn(void* memory) const {
    return {Find(kPreActivation, memory), Find<int32_t>(kLayout, memory), Find(kNarrowedX, memory),
            Find(kNarrowedActivated, memory)};
  }

  Decision DecisionIn(void* memory) const {
    return {Find<int64_t>(kIds, memory), Find(kScores, memory), Find(kLogits, memory),
            Find<int32_t>(kCounts, memory), Find(kLoss, memory)};
  }

  // Logits that need not be kept borrow the place of the pre-activation, which comes later. A few
  // get a place of their own, since that costs less than an allocation.
  Decision NewDecisionIn(void* memory) const {
    Decision decision = DecisionIn(memory);
    if (!decision.logits) decision.logits = Find(room_for_logits_, memory);
    return decision;
  }

 private:
  enum Part {
    kPreActivation,
    kNarrowedX,
    kNarrowedActivated,
    kLayout,
    kIds,
    kScores,
    kLogits,
    kPassingLogits,
    kCounts,
    kLoss,
    kNumParts
  };
  static constexpr int64_t kAbsent = -1, kFewBytes = 1 << 17;

  void Reserve(Part part, int64_t bytes) {
    starts_[part] = bytes > 0 ? bytes_ : kAbsent;
    bytes_ += Aligned(bytes);
  }

  template <typename T = void>
  T* Find(Part part, void* memory) const {
    if (starts_[part] == kAbsent) return nullptr;
    return reinterpret_cast<T*>(static_cast<char*>(memory) + starts_[part]);
  }

  std::array<int64_t, kNumParts> starts_;
  int64_t bytes_ = 0;
  Part room_for_logits_ = kPassingLogits;
};

}  // namespace paddle_moe
