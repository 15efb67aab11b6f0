// The passes of experts that are spread over ranks: some rows travel while others are multiplied.
#pragma once

#include "bindings/expert_pass.h"
#include "bindings/started_pipeline.h"

namespace paddle_moe {

// It takes the outputs of `start_pipeline` from the call.
class SpreadPass {
 public:
  SpreadPass(const Device& device, const Call& call);

  // The tokens that this rank's experts get. The backward pass lacks their scores, and has their
  // ids only if "RowIds" is among the operands.
  Batch Arrivals() const;

  // `experts` is the pass over `Arrivals`. All else is of the tokens at home.
  Tensor Forward(const ExpertPass& experts, const Shape& shape);
  void Backward(const ExpertPass& experts, const void* y_grad, const ExpertGrads& grads);

 private:
  void RunStages(const std::vector<Phases>& stages, const ExpertPass& experts,
                 const Departure& departure, Homecoming* home,
                 const std::function<void(const ExpertPass& part)>& multiply) const;
  Tensor OffsetsByStage(const std::vector<Phases>& stages, Groups groups) const;
  bool AreRowsFp8() const { return call_.dtype("Rows") == DataType::UINT8; }
  bool SendGradients(const void* y_grad, bool trains_weights, Departure& departure) const;
  Tensor QueueStamps(Loan& loan, bool is_backward) const;
  void CheckStamps(const Tensor& stamps, void* result, int64_t bytes) const;

  const Device& device_;
  const Call& call_;
  const Itinerary itinerary_;
  const OutwardLayout layout_;
  const ExchangeStream stream_;
  const int32_t top_k_;
  const std::unique_ptr<StartedPipeline> started_;  // Null in the backward pass.
};

}  // namespace paddle_moe
