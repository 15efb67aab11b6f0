// Chooses the kernel for each product.
#include <algorithm>

#include "kernels/cuda/expanded_product.cuh"
#include "kernels/cuda/swapped_product.cuh"
#include "kernels/portable/config.cuh"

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

// The last two swap the operands, and need 16 bits.
enum class Kernel { kOrdinary, kStreaming, kHopperQuantized };

// Whether the streaming kernel, which reads the weights again for every few rows, is the fastest.
bool HasFewRows(const Groups& groups, const Weights& weights, bool has_wgmma) {
  const int64_t rows = groups.max_rows, count = groups.count;
  if (weights.IsQuantized()) return rows <= std::max<int64_t>(8, (has_wgmma ? 6 : 64) * count);
  if (!groups.offsets) return rows * weights.width <= 256 * 128;  // A router's logits.
  return rows <= std::max<int64_t>(8, 2 * count);
}

int32_t PartWidth(const Project& task) { return task.weights.width; }
int32_t PartWidth(const ProjectAndActivate& task) {
  return task.weights.width / task.activation.Parts();
}

template <typename Task>
Kernel KernelFor(const Task& task, const Gpu& gpu) {
  const Groups& groups = task.groups;
  const bool is_quantized = task.weights.IsQuantized(), is_auto = gpu.backend == GemmBackend::kAuto;
  const bool suits = task.dtype != DType::kFloat32 && (is_quantized || is_auto) &&
                     (groups.offsets || groups.count == 1) && task.input.width % kPackSize == 0 &&
                     PartWidth(task) % kPackSize == 0;
  if (!suits) return Kernel::kOrdinary;
  // The Hopper kernel counts its input's packs in 32 bits.
  const bool has_wgmma = is_quantized && is_auto &&
                         int64_t{groups.max_rows} * task.input.width / kPackSize <= INT32_MAX &&
                         UsesWgmma(CurrentDevice(), task.dtype, {task.low_rank.rank()});
  if (task.weights.transposed || !HasFewRows(groups, task.weights, has_wgmma)) {
    return has_wgmma ? Kernel::kHopperQuantized : Kernel::kOrdinary;
  }
  const bool has_mma =
      task.dtype == DType::kFloat16 || Attribute<cudaDevAttrComputeCapabilityMajor>() >= 8;
  return has_mma ? Kernel::kStreaming : Kernel::kOrdinary;
}

bool StartsEarly(const ProjectAndActivate&, const Gpu&) { return false; }
bool StartsEarly(const Project& task, const Gpu& gpu) {
  return task.follows && KernelFor(*task.follows, gpu) == Kernel::kStreaming;
}

// Says whether it has run the task.
template <typename Task>
bool RunsSwapped(const Task& task, const Gpu& gpu) {
  const Kernel kernel = KernelFor(task, gpu);
  if (kernel == Kernel::kOrdinary) return false;
  WithElement(task.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      const SwappedProduct<T> product(task);
#ifdef PADDLE_MOE_WITH_SM90
      if (kernel == Kernel::kHopperQuantized) return RunHopperQuantizedGemm(product, gpu);
#endif
      RunStreamingGemm(product, StartsEarly(task, gpu), gpu);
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
  using portable::kTileSize;
  constexpr int kShortestRun = 256;
  if (task.groups.offsets || task.groups.count > 1 || task.transposed || task.adds) return 1;
  const int tiles = CeilDiv(task.tokens.width, kTileSize) * CeilDiv(task.rows.width, kTileSize);
  return std::max(1, std::min(NumMultiprocessors() / tiles, task.groups.max_rows / kShortestRun));
}

}  // namespace

void Run(const Project& task, const Gpu& gpu) {
  if (task.groups.max_rows == 0) return;
  if (RunsSwapped(task, gpu)) return;
  if (task.weights.IsQuantized()) return RunExpanded(task, task.input.width, gpu);
  if (task.input.index) {  // Only LoRA's narrow products do, which would not fill a Hopper tile.
    return WithElement(task.dtype,
                       [&](auto element) { PortableGemm<decltype(element)>::Run(task, gpu); });
  }
  Dispatch(task, {task.input.width, task.weights.width, task.low_rank.rank()}, gpu);
}

void Run(const ProjectAndActivate& task, const Gpu& gpu) {
  if (task.groups.max_rows == 0) return;
  if (RunsSwapped(task, gpu)) return;
  if (task.weights.IsQuantized()) return RunExpanded(task, task.input.width, gpu);
  Dispatch(task, {task.input.width, PartWidth(task), task.low_rank.rank()}, gpu);
}

void Run(const BackpropActivation& task, const Gpu& gpu) {
  if (task.groups.max_rows == 0) return;
  if (task.weights.IsQuantized()) {
#ifdef PADDLE_MOE_WITH_SM90
    const Project product{task.dtype,    task.groups, task.output_grads,    task.weights,
                          task.low_rank, nullptr,     task.scored_activated};
    if (RunsSwapped(product, gpu)) return FinishBackprop(task, gpu);
#endif
    return RunExpanded(task, task.output_grads.width, gpu);
  }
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
