#include "kernels/cuda/launch.cuh"
#include "kernels/dispatch.h"

namespace paddle_moe {

void Run(const AddressParcels& task, const Gpu& gpu) { cuda::RunItems(task, gpu); }
void Run(const LabelParcels& task, const Gpu& gpu) { cuda::RunItems(task, gpu); }

void Run(const CopyBytes& task, const Gpu& gpu) {
  cuda::Check(cudaMemcpyAsync(task.to, task.from, task.size, cudaMemcpyDefault,
                              static_cast<cudaStream_t>(gpu.stream)));
}

}  // namespace paddle_moe
