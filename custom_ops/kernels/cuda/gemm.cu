// Chooses the kernel for each product.
#include <algorithm>

#include "kernels/cuda/expanded_product.cuh"
#include "kernels/cuda/forward_product.cuh"

namespace paddle_moe {

using namespace cuda;

bool UsesWgmma(int device, DType dtype, std::initializer_list<int32_t> widths) {
#ifdef PADDLE_MOE_WITH_SM90
  // TMA moves rows in units of 16 bytes.
  return (dtype == DType::kFloat16 || dtype == DType::kBfloat16) &&
         std::all_of(widths.begin(), widths.end(), [](int32_t w) { return w % kPackSize == 0; }) &&
         Attribute<cudaDevAttrComputeCapabilityMajor>(device) == 9;
#else
  return false;
#endif
}

namespace {

template <typename Task>
void Dispatch(const Task& task, std::initializer_list<int32_t> widths, const Gpu& gpu) {
  WithElement(task.dtype, [&](auto element) {
    using T = decltype(element);
#ifdef PADDLE_MOE_WITH_SM90
    if constexpr (sizeof(T) == 2) {
      if (gpu.backend == GemmBackend::kAuto && UsesWgmma(CurrentDevice(), task.dtype, widths)) {
        return HopperGemm<T>::Run(task, gpu);
      }
    }
#endif
    PortableGemm<T>::Run(task, gpu);
  });
}

// Whether the streaming kernel, which reads the weights again for every few rows, is the fastest.
bool HasFewRows(const Groups& groups, const Weights& weights, bool is_router, bool has_wgmma) {
  const int64_t rows = groups.max_rows, count = groups.count;
  if (weights.IsQuantized()) return rows <= std::max<int64_t>(8, (has_wgmma ? 6 : 64) * count);
  if (is_router) return rows * weights.width <= 256 * 128;
  return rows <= std::max<int64_t>(8, count / 4);
}

// Runs a forward product on a kernel that has the weights on its left side, if one suits it.
template <typename Task>
bool RunsWithWeightsLeft(const Task& task, int32_t part_width, const Weights& next,
                         const Gpu& gpu) {
  const Groups& groups = task.groups;
  const bool is_quantized = task.weights.IsQuantized();
  const bool is_auto = gpu.backend == GemmBackend::kAuto;
  if (task.weights.transposed || !(is_quantized || is_auto)) return false;
  if (!groups.offsets && groups.count > 1) return false;
  if (task.input.width % kPackSize != 0 || part_width % kPackSize != 0) return false;
  // The Hopper kernel counts its input's packs in 32 bits.
  const bool has_wgmma = is_quantized && is_auto && task.low_rank.rank() == 0 &&
                         int64_t{groups.max_rows} * task.input.width <= INT32_MAX &&
                         UsesWgmma(CurrentDevice(), task.dtype, {});
  const bool streams = HasFewRows(groups, task.weights, !groups.offsets, has_wgmma);
  if (!streams && !has_wgmma) return false;
  if (task.dtype == DType::kFloat32) return false;
  if (task.dtype == DType::kBfloat16 && Attribute<cudaDevAttrComputeCapabilityMajor>() < 8) {
    return false;
  }
  WithElement(task.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
#ifdef PADDLE_MOE_WITH_SM90
      if (!streams) return RunHopperQuantizedGemm(ForwardProduct<T>(task), gpu);
#endif
      RunStreamingGemm(ForwardProduct<T>(task), next, gpu);
    }
  });
  return true;
}

template <typename T>
__global__ void SumSplits(const float* splits, int num_splits, int64_t size, T* output) {
  PdlTriggerThenWait();
  const int64_t i = ThreadIndex();
  if (i >= size) return;
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < num_splits; ++split) sum += splits[split * size + i];
  output[i] = T(sum);
}

// How many runs to cut one group into, so that its few output tiles still fill the GPU.
int NumSplits(const WeightGradient& task) {
  constexpr int kTileSize = 128, kShortestRun = 256;
  if (task.groups.offsets || task.groups.count > 1 || task.transposed || task.adds) return 1;
  const int tiles = CeilDiv(task.tokens.width, kTileSize) * CeilDiv(task.rows.width, kTileSize);
  return std::max(1, std::min(NumMultiprocessors() / tiles, task.groups.max_rows / kShortestRun));
}

}  // namespace

void Run(const Project& task, const Gpu& gpu) {
  if (task.groups.max_rows == 0) return;
  if (RunsWithWeightsLeft(task, task.weights.width, {}, gpu)) return;
  if (task.weights.IsQuantized()) return RunExpanded(task, task.input.width, gpu);
  if (task.input.index) {  // Only LoRA's narrow products do, which would not fill a Hopper tile.
    return WithElement(task.dtype,
                       [&](auto element) { PortableGemm<decltype(element)>::Run(task, gpu); });
  }
  Dispatch(task, {task.input.width, task.weights.width, task.low_rank.rank()}, gpu);
}

void Run(const ProjectAndActivate& task, const Gpu& gpu) {
  if (task.groups.max_rows == 0) return;
  const int32_t part_width = task.weights.width / task.activation.Parts();
  if (RunsWithWeightsLeft(task, part_width, task.next, gpu)) return;
  if (task.weights.IsQuantized()) return RunExpanded(task, task.input.width, gpu);
  Dispatch(task, {task.input.width, part_width, task.low_rank.rank()}, gpu);
}

void Run(const BackpropActivation& task, const Gpu& gpu) {
  if (task.groups.max_rows == 0) return;
  if (task.weights.IsQuantized()) return RunExpanded(task, task.output_grads.width, gpu);
  Dispatch(task, {task.output_grads.width, task.weights.width, task.low_rank.rank()}, gpu);
}

void Run(const WeightGradient& task, const Gpu& gpu) {
  if (task.groups.max_rows == 0 && task.row_sums) Run(task.RowSumsAlone(), gpu);
  if (task.groups.max_rows == 0 && task.adds) return;
  const int64_t size = int64_t{task.tokens.width} * task.rows.width;
  const int num_splits = NumSplits(task);
  WithElement(task.dtype, [&](auto element) {
    using T = decltype(element);
    if (task.groups.max_rows == 0) {
      Check(cudaMemsetAsync(task.output, 0, task.groups.count * size * sizeof(T),
                            static_cast<cudaStream_t>(gpu.stream)));
    } else if (reinterpret_cast<uintptr_t>(task.output) % sizeof(uint4) != 0) {
      PortableGemm<T>::Run(task, gpu);  // TMA cannot add to an unaligned view into a larger buffer.
    } else if (num_splits == 1) {
      Dispatch(task, {task.tokens.width, task.rows.width}, gpu);
    } else {
      float* splits = gpu.Scratch<float>(num_splits * size);
      WideWeightGradient split_task{task};
      split_task.groups.count = num_splits;
      split_task.output = splits;
      Dispatch(split_task, {task.tokens.width, task.rows.width}, gpu);
      Launch(SumSplits<T>, Cover(size), gpu, splits, num_splits, size,
             static_cast<T*>(task.output));
    }
  });
}

}  // namespace paddle_moe
