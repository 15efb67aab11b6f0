// Chooses between the Hopper and the portable kernels.
#include <algorithm>

#include "kernels/cuda/gemm_tasks.cuh"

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
  if (task.input.index) {  // Only LoRA's narrow products do, which would not fill a Hopper tile.
    return WithElement(task.dtype,
                       [&](auto element) { PortableGemm<decltype(element)>::Run(task, gpu); });
  }
  Dispatch(task, {task.input.width, task.weights.width, task.low_rank.rank()}, gpu);
}

void Run(const ProjectAndActivate& task, const Gpu& gpu) {
  if (task.groups.max_rows == 0) return;
  const int32_t part_width = task.weights.width / task.activation.Parts();
  Dispatch(task, {task.input.width, part_width, task.low_rank.rank()}, gpu);
}

void Run(const BackpropActivation& task, const Gpu& gpu) {
  if (task.groups.max_rows == 0) return;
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
