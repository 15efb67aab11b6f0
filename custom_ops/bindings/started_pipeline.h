// What `start_pipeline` hands to the `layer` operator, while the tokens are still travelling.
#pragma once

#include "comm/pipeline.h"

namespace paddle_moe {

struct StartedPipeline {
  Departure tokens;
  Tensor ids, scores;  // Of the arriving tokens.
  Event choices_arrived;
};

// Between the two operators it is known by a key, since only tensors can pass there.
int64_t KeepStartedPipeline(std::unique_ptr<StartedPipeline> started);

// Null if it has been taken. Python takes one that an error has left behind.
std::unique_ptr<StartedPipeline> TakeStartedPipeline(int64_t key);

}  // namespace paddle_moe
