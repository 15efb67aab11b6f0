#include "kernels/cuda/launch.cuh"
#include "kernels/memory.h"

namespace paddle_moe {
namespace {

cudaStream_t StreamOf(const Gpu& gpu) { return static_cast<cudaStream_t>(gpu.stream); }

}  // namespace

void Run(const CopyBytes& task, const Gpu& gpu) {
  cuda::Check(cudaMemcpyAsync(task.to, task.from, task.size, cudaMemcpyDefault, StreamOf(gpu)));
}

void Run(const ZeroBytes& task, const Gpu& gpu) {
  cuda::Check(cudaMemsetAsync(task.to, 0, task.size, StreamOf(gpu)));
}

void Run(const WaitForDevice&, const Gpu& gpu) {
  cuda::Check(cudaStreamSynchronize(StreamOf(gpu)));
}

}  // namespace paddle_moe
