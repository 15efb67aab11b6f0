// What `start_pipeline` hands to the `layer` operator, while the tokens are still travelling.
#pragma once

#include "comm/pipeline.h"

namespace paddle_moe {

struct StartedPipeline {
  Departure tokens;
  Tensor scores;  // Of the arriving tokens.
  Event choices_arrived;
};

// One byte on the host, which owns it until it is taken or the tensor is freed.
Tensor AsTensor(std::unique_ptr<StartedPipeline> started);

// The backward pass keeps that tensor, and so keeps nothing of the transfers.
std::unique_ptr<StartedPipeline> TakeStartedPipeline(const Tensor& tensor);

}  // namespace paddle_moe
