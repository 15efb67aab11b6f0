// What `start_pipeline` hands to the `layer` operator, while the tokens are still travelling.
#pragma once

#include "comm/pipeline.h"

namespace paddle_moe {

struct StartedPipeline {
  Departure tokens;
  Tensor scores;  // Of the arriving tokens.
  Event choices_arrived;
};

// Empties the tensor that carries it, so that the backward pass keeps nothing of it.
std::unique_ptr<StartedPipeline> TakeStartedPipeline(const Tensor& carrier);

}  // namespace paddle_moe
