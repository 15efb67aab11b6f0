// What the experts operator shares with the layer operator.
#pragma once

#include "bindings/expert_pass.h"

namespace paddle_moe {

// Where the experts run, and with which grouped GEMM.
Device ExpertDevice(const Call& call);

// The inputs "X", "Ids" and "Scores", and any "Counts" of the slots in use.
Batch ReadBatch(const Device& device, const Call& call);

const void* ReadOutputGradient(const Device& device, const Call& call);

}  // namespace paddle_moe
