#include "kernels/copies.h"
#include "kernels/cuda/launch.cuh"

namespace paddle_moe {
namespace {

template <typename Element>
struct AddUpAs : AddUp {
  __device__ void operator()(int64_t i) const { At<Element, float>(i); }
};

}  // namespace

void Run(const ChooseCopies& task, const Gpu& gpu) { cuda::RunItems(task, gpu); }
void Run(const AddToLoad& task, const Gpu& gpu) { cuda::RunItems(task, gpu); }

void Run(const AddUp& task, const Gpu& gpu) {
  cuda::WithElement(task.dtype,
                    [&](auto element) { cuda::RunItems(AddUpAs<decltype(element)>{task}, gpu); });
}

}  // namespace paddle_moe
