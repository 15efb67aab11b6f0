// BackpropActivation's epilogue as a kernel of its own. It sums over 128 columns of a row within a
// warp, and a warp of the quantised GEMM has only 32.
#include "kernels/cuda/swapped_product.cuh"

namespace paddle_moe::cuda {
namespace {

template <typename T, bool kGated>
__global__ void BackpropRows(const __grid_constant__ BackpropEpilogue<T, kGated> epilogue,
                             Groups groups, int row_threads) {
  PdlTriggerThenWait();
  const int64_t row = groups.Begin(0) + ThreadIndex() / row_threads;
  const int column = ThreadIndex() % row_threads * kPackSize;
  const bool inside = row < groups.Begin(groups.count) && column < epilogue.width;
  if (!__any_sync(kAllLanes, inside)) return;
  const Site<true> site{{inside}, 0, static_cast<int32_t>(row), column};
  const Pack<T> products[] = {site.Load(epilogue.scored_activated.At(site.row, column))};
  epilogue.Finish(site, epilogue.Fetch(site), products);
}

}  // namespace

void FinishBackprop(const BackpropActivation& task, const Gpu& gpu) {
  const int row_threads =
      CeilDiv(task.weights.width, kScorePartWidth) * kScorePartWidth / kPackSize;
  const Grid grid = Cover(task.groups.max_rows, row_threads);
  WithElement(task.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      task.activation.gated ? Launch(BackpropRows<T, true>, grid, gpu,
                                     BackpropEpilogue<T, true>(task), task.groups, row_threads)
                            : Launch(BackpropRows<T, false>, grid, gpu,
                                     BackpropEpilogue<T, false>(task), task.groups, row_threads);
    }
  });
}

}  // namespace paddle_moe::cuda
