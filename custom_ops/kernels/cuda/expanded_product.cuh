// Any product with quantised weights, on the kernels for plain ones: the weights are expanded into
// scratch memory, a few experts at a time. With many rows in each group, that costs little.
#pragma once

#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/gemm.h"

namespace paddle_moe::cuda {

// Enough for a run's tiles to fill the GPU several times over.
constexpr int64_t kMostExpandedBytes = 128 << 20;
constexpr int32_t kFewestRuns = 4;

template <typename Task>
void RunExpanded(const Task& task, int32_t depth, const Gpu& gpu) {
  const int64_t row_bytes = int64_t{task.weights.width} * (task.dtype == DType::kFloat32 ? 4 : 2);
  const int32_t count = task.groups.count;
  const int32_t longest_run =
      std::clamp<int64_t>(kMostExpandedBytes / (depth * row_bytes), 1, CeilDiv(count, kFewestRuns));
  const int32_t run = CeilDiv(count, CeilDiv(count, longest_run));
  void* expanded = gpu.allocate(run * depth * row_bytes);

  for (int32_t first = 0; first < count; first += run) {
    const auto from_first = [&](const void* data, int64_t rows) -> const void* {
      return data ? static_cast<const char*>(data) + first * rows * row_bytes : nullptr;
    };
    QuantizedMatrices matrices = task.weights.Matrices(depth);
    matrices.data = matrices.Tiles(first, 0);
    Task plain = task;
    plain.groups.offsets += first;
    plain.groups.count = std::min(run, count - first);
    plain.weights = {expanded, task.weights.width, task.weights.transposed};
    plain.low_rank.weights.data = from_first(task.low_rank.weights.data, task.low_rank.rank());
    if constexpr (!std::is_same_v<Task, BackpropActivation>) plain.bias = from_first(task.bias, 1);
    if constexpr (std::is_same_v<Task, Project>) plain.follows = nullptr;
    Run(ExpandWeights{task.dtype, plain.groups, matrices, expanded}, gpu);
    Run(plain, gpu);
  }
}

}  // namespace paddle_moe::cuda
