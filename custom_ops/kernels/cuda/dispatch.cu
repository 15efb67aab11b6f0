#include "kernels/cuda/launch.cuh"
#include "kernels/dispatch.h"

namespace paddle_moe {

void Run(const LookUpDestinations& task, const Gpu& gpu) { cuda::RunItems(task, gpu); }
void Run(const RecordTraffic& task, const Gpu& gpu) { cuda::RunItems(task, gpu); }
void Run(const LabelSentTokens& task, const Gpu& gpu) { cuda::RunItems(task, gpu); }

}  // namespace paddle_moe
