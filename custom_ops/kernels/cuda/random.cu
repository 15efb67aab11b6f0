#include "kernels/cuda/launch.cuh"
#include "kernels/random.h"

namespace paddle_moe {
namespace {

template <typename T>
struct TypedJitter : Jitter {
  __device__ void operator()(int64_t i) const { Apply<T, float>(i); }
};

}  // namespace

void Run(const FillUniform& task, const Gpu& gpu) { cuda::RunItems(task, gpu); }

void Run(const Jitter& task, const Gpu& gpu) {
  cuda::WithElement(
      task.dtype, [&](auto element) { cuda::RunItems(TypedJitter<decltype(element)>{task}, gpu); });
}

}  // namespace paddle_moe
